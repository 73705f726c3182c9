"""The strategy's private hooks, and the parts of Lightning that start, watch and signal processes."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_hogwild.core import Session, Team
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.private.names import namespace_of

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


class LaunchHooks(DDPStrategy):
    """Calls two hooks of the strategy from ``DDPStrategy``'s private extension point."""

    _check_settings: Callable[..., None]
    _launch: Callable[..., Any]

    def _configure_launcher(self) -> None:
        self._check_settings(syncs_batchnorm=getattr(self, "_layer_sync", None) is not None)
        if self.world_size > 1:
            super()._configure_launcher()
            launcher: Any = self.launcher  # Lightning tests its class, and spawning pickles it: so no subclass.
            launcher.launch = partial(self._launch, partial(type(launcher).launch, launcher))


def is_tuner_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def on_sigterm(trainer: Any, report: Callable[[], None]) -> AbstractContextManager[None]:
    """Replaces Lightning's handler, whose broadcast would meet no partner."""
    connector, pid = trainer._signal_connector, os.getpid()

    def notice(*_: object) -> None:
        if os.getpid() != pid:  # A forked helper, such as a pool's, has inherited the handler.
            os._exit(143)
        connector.received_sigterm = True
        report()

    return replaced(connector, "_sigterm_notifier_fn", notice)


def weights_synced_by(trainer: Any, session: Session) -> AbstractContextManager[None]:
    """Before ``validate``, ``test`` and ``predict``, DDP broadcasts all weights.

    That fails on quantised ones and after a worker's death, and would give each worker a copy of a shared table.
    """
    return replaced(namespace_of(trainer)[0].strategies.ddp, "_sync_module_states", session.sync_with_rank_zero)


def data_prepared_in(trainer: Any, team: Team) -> AbstractContextManager[None]:
    """Around ``prepare_data`` Lightning makes a process group of all ranks, which would wait for the dead for ever."""

    @contextmanager
    def barrier() -> Iterator[None]:
        with replaced(team.deaths, "may_stand_still", True):  # A download may take any time.
            yield
        team.gather(None)

    return replaced(namespace_of(trainer)[0].trainer.connectors.data_connector, "_InfiniteBarrier", barrier)


class RequeueSignal:
    """Lightning answers SLURM's signal in its handler, wherever each worker is. Here the handler only notes it.

    A long validation or step could outlast the job, so after a while ``give_up`` is called.
    """

    PATIENCE = 20.0

    def __init__(self, trainer: Any, give_up: Callable[[], None]) -> None:
        self._connector, self._give_up = trainer._signal_connector, give_up
        self._stock, self._number = self._connector._slurm_sigusr_handler_fn, 0
        self._timer: threading.Timer | None = None
        self.received = self._answered = 0  # Counts, since each worker gets the same signal at another moment.

    @property
    def is_pending(self) -> bool:
        return self.received > self._answered

    @contextmanager
    def noting(self) -> Iterator[None]:
        with replaced(self._connector, "_slurm_sigusr_handler_fn", self._note):
            try:
                yield
            finally:
                self._cancel_timer()

    def answer(self, received: int) -> None:
        """Saves, and has SLURM requeue the job, unless that is done for so many signals."""
        if received > self._answered:
            self._answered = received
            self._cancel_timer()
            self._stock(self._number, None)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _note(self, number: int, _frame: object) -> None:
        self._number, self.received = number, self.received + 1
        if self.is_pending and self._timer is None:
            self._timer = threading.Timer(self.PATIENCE, self._give_up)
            self._timer.daemon = True
            self._timer.start()


def suspend_observers() -> Callable[[Collection[int]], None]:
    """Stops the launcher's threads that kill rank 0, rescue or not, when a child fails.

    Returns what restarts them. That takes the process ids of the workers whose death the job has outlived.
    """
    watched = []
    observers: list[Any] = [thread for thread in threading.enumerate() if hasattr(thread, "_child_processes")]
    for observer in observers:
        if observer._child_processes:
            watched.append((type(observer), observer._child_processes))
            observer._child_processes = []  # It ends when it has none to watch.

    def restart(dead: Collection[int]) -> None:
        for kind, children in watched:
            for child in children:
                child.poll()  # Reaps the dead.
            kind(main_pid=os.getpid(), child_processes=[child for child in children if child.pid not in dead]).start()

    return restart
