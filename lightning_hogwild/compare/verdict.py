"""Which contender to recommend, and what would make that doubtful."""

import math
from collections.abc import Sequence

from lightning_hogwild.compare.plan import Contender, Facts, Request
from lightning_hogwild.compare.results import Result, time_to

_CLOSE_IN_TIME = 1.15  # One run's time varies by about this factor.
_CLOSE_IN_VALUE = 0.01  # As a share of what training has gained.
_SHORT_SECONDS = 2.0
_SIMPLEST_FIRST = ("One device", "DDP", "Hogwild")


class Verdict:
    """A **score** is the monitored value, with its sign turned if lower is better."""

    def __init__(self, request: Request, facts: Facts, results: Sequence[Result]) -> None:
        self._request, self._facts, self._sign = request, facts, 1 if request.higher_is_better else -1
        self._finished = [result for result in results if result.failure is None]
        scores = [self._sign * point.value for result in self._finished for point in result.curve]
        self._worst = min(filter(math.isfinite, scores), default=-math.inf)
        learned = [result for result in self._finished if self._best(result) > self._scores(result)[0]]
        ending_better = [result for result in learned if self._last(result) > self._scores(result)[0]]
        self._learned = [result for result in learned if not self._has_fallen_back(result)] or ending_better
        self._unstable = [result for result in learned if result not in self._learned]
        # A kind's poorer settings, such as a rate that diverges, must not pull the target down.
        bests = [max(map(self._best, results)) for results in self._by_kind()]
        self.target = self._sign * min(bests) if bests else None
        """The best value that one device, DDP and Hogwild have all reached."""

    def seconds_to_target(self, result: Result) -> float | None:
        curve = list(zip((point.seconds for point in result.curve), self._scores(result), strict=True))
        return None if self.target is None else time_to(self._sign * self.target, curve)

    def recommendation(self) -> list[str]:
        """A sentence, and then the lines of code."""
        if not self._finished:
            return ["No run finished, so there is no recommendation."]
        if not self._learned:
            return ["No run improved on the untrained model. Check `--mode`, or pass more `--batches`."]
        choice, reason = self._by_quality() if self._request.simulate else self._by_time()
        return [reason, *self._imports(choice.contender), self._code(choice.contender)]

    def notes(self) -> list[str]:
        finished, notes = self._finished, []
        if names := "; ".join(result.contender.name for result in self._unstable):
            notes.append(f"These lost most of what they had learned, and so can't win: {names}.")
        if self._has_fixed_schedule():
            notes.append(
                "The learning rate's schedule is fixed in steps, and one device takes more steps than several. So the "
                "runs had different schedules. Derive its lengths from `trainer.estimated_stepping_batches`."
            )
        if len({result.records[0].weights for result in finished}) > 1:
            notes.append("The runs started from different weights. Draw them from torch's, NumPy's or Python's seed.")
        if (samples := [result.curve[-1].samples for result in finished]) and max(samples) > 1.02 * min(samples):
            notes.append(
                f"The runs trained on {min(samples):,} to {max(samples):,} samples. Keep the loader's batch size the "
                "same for any number of devices, and give each rank its own share of an iterable dataset."
            )
        if not self._request.simulate and any(result.curve[-1].seconds < _SHORT_SECONDS for result in finished):
            notes.append(f"A run took under {_SHORT_SECONDS:g} s, so the times are rough. Pass more `--batches`.")
        warnings = (text for result in finished for record in result.records for text in record.warnings)
        return notes + list(dict.fromkeys(warnings))

    def _scores(self, result: Result) -> list[float]:
        """Where the value is unknown or not finite, the worst that any run has had stands in."""
        return [self._sign * point.value if math.isfinite(point.value) else self._worst for point in result.curve]

    def _best(self, result: Result) -> float:
        return max(self._scores(result))

    def _last(self, result: Result) -> float:
        return self._scores(result)[-1]

    def _has_fallen_back(self, result: Result) -> bool:
        """Whether it has lost half of what it had gained, or more."""
        return self._last(result) <= (self._scores(result)[0] + self._best(result)) / 2

    def _by_kind(self) -> list[list[Result]]:
        kinds = ([result for result in self._learned if result.contender.kind == kind] for kind in _SIMPLEST_FIRST)
        return [results for results in kinds if results]

    def _by_time(self) -> tuple[Result, str]:
        def seconds(result: Result) -> float:
            time = self.seconds_to_target(result)
            return math.inf if time is None else max(time, 1e-9)

        finalists = [min(results, key=seconds) for results in self._by_kind()]
        first, *others = sorted(finalists, key=seconds)
        if not others:
            return first, f"Use {_called(first)}: it is the only kind that has finished and learned."
        close = [result for result in finalists if seconds(result) < _CLOSE_IN_TIME * seconds(first)]
        if len(close) > 1:
            names = " and ".join(_called(result) for result in close)
            return close[0], f"Too close to call between {names}. Use {_called(close[0])}, which is simpler."
        ratios = ", and ".join(f"{seconds(one) / seconds(first):.2f} times as fast as {_called(one)}" for one in others)
        reason = f"Use {_called(first)}. It is {ratios}, to {self.target:.4g}."
        best = max((result for result in self._learned if result.contender.workers > 1), key=self._last, default=first)
        if best.contender.kind != first.contender.kind and not self._is_close(first, best):
            reason += f" If samples count more than time, {_called(best)} gets further on as many."
        return first, reason

    def _by_quality(self) -> tuple[Result, str]:
        """One device is only the yardstick here."""
        finalists = [max(results, key=self._last) for results in self._by_kind()]
        several = [result for result in finalists if result.contender.workers > 1] or finalists
        if len(several) == 1:
            return several[0], f"Use {_called(several[0])}: the others have failed, or learned nothing."
        ddp, hogwild = several
        if self._is_close(ddp, hogwild) and self._is_close(hogwild, ddp):
            return (
                ddp,
                "Too close to call on equal samples. Run this on the real devices to see which is faster, or use DDP.",
            )
        best = max(several, key=self._last)
        return (
            best,
            f"Use {_called(best)}: it gets further on equal samples. Only the real devices can show the speeds.",
        )

    def _is_close(self, result: Result, better: Result) -> bool:
        """Whether the first is at most a little behind."""
        start = self._scores(better)[0]
        return self._last(better) - self._last(result) <= _CLOSE_IN_VALUE * (self._last(better) - start)

    def _imports(self, contender: Contender) -> list[str]:
        namespace = self._facts.namespace
        ours = "lightning_hogwild" + ".pytorch_lightning" * (namespace == "pytorch_lightning")
        if contender.kind == "Hogwild":
            return [f"from {ours} import HogwildStrategy" if contender.balance else "import lightning_hogwild"]
        ddp, scaler = f"from {namespace}.strategies import DDPStrategy", f"from {ours} import LearningRateScaler"
        return [ddp] * (contender.kind == "DDP") + [scaler] * bool(contender.rule)

    def _code(self, contender: Contender) -> str:
        def call(name: str, arguments: dict[str, object]) -> str:
            return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})".replace("'", '"')

        on_gpu = self._request.accelerator == "gpu"
        parts = [] if self._request.simulate and not on_gpu else [f'accelerator="{self._request.accelerator}"']
        parts.append(f"devices={contender.workers}")
        if arguments := contender.strategy_arguments(self._facts, on_gpu=on_gpu or self._request.simulate):
            parts.insert(0, f"strategy={call(f'{contender.kind}Strategy', arguments)}")
        elif contender.kind == "Hogwild":
            parts.insert(0, 'strategy="hogwild"')
        if contender.rule:
            parts.append(f"callbacks=[{call('LearningRateScaler', contender.scaler_arguments(self._facts))}]")
        return f"Trainer({', '.join(parts)})"

    def _has_fixed_schedule(self) -> bool:
        """Whether an unscaled run had, after as many samples, a rate that one device had nowhere near there."""
        unscaled = {one.contender.workers: one.records[0].rates for one in self._finished if _is_plain(one.contender)}
        own, workers = unscaled.get(1), self._request.devices
        if not own or self._facts.has_plateau_scheduler:
            return False
        reach, slack = 2 * workers * self._facts.accumulation, 0.1 * max(own)
        for batch, rate in enumerate(unscaled.get(workers, ())):
            near = own[max(batch * workers - reach, 0) : batch * workers + reach]
            if near and not min(near) - slack <= rate <= max(near) + slack:
                return True
        return False


def _is_plain(contender: Contender) -> bool:
    return not (contender.rule or contender.balance)


def _called(result: Result) -> str:
    contender = result.contender
    return "one device" if contender.workers == 1 else contender.kind + " with `balance=True`" * contender.balance
