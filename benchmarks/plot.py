"""Draws quality against time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

Curve = Sequence[tuple[float, float]]

_LINES = {
    "single": ("One process", "#777777", "-"),
    "ddp": ("DDP", "#D55E00", "-"),
    "bare": ("Hogwild by hand, no Lightning", "#000000", ":"),
    "plain": ("A plain loop with Hogwild", "#CC79A7", "-"),
    "default": ("Hogwild, default", "#E69F00", "-"),
    "aliased": ("Hogwild, aliased", "#0072B2", "-"),
    "copies": ("Hogwild, local copies", "#009E73", "-"),
    "default before": ("Baseline, default", "#E69F00", "--"),
    "aliased before": ("Baseline, aliased", "#0072B2", "--"),
    "copies before": ("Baseline, local copies", "#009E73", "--"),
}


def plot_curves(
    path: Path,
    curves: Mapping[str, Mapping[str, Sequence[Curve]]],
    measures: Mapping[str, str],
    targets: Mapping[str, float],
) -> None:
    """A panel for each workload, with a line for each contender: the median over its repeats at each evaluation."""
    # Imported late, so that it is no part of the memory that the runs are charged with.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.0, 4.0 * len(curves)), 3.8), layout="constrained")
    (panels,) = figure.subplots(1, len(curves), squeeze=False)
    for panel, (workload, contenders) in zip(panels, curves.items(), strict=True):
        lowest = targets[workload]
        for contender, repeats in contenders.items():
            seconds, qualities = np.median(repeats, axis=0).T
            label, colour, style = _LINES[contender]
            panel.plot(seconds, qualities, style, color=colour, label=label, marker=".")
            lowest = min(lowest, *qualities[1:])
        panel.axhline(targets[workload], color="#BBBBBB", linewidth=1, linestyle="--", zorder=0)
        panel.set(title=workload, xlabel="seconds of training", ylabel=f"test {measures[workload]}, %")
        panel.set_xlim(left=0)
        panel.set_ylim(bottom=max(0, lowest - 3))  # The untrained network's score would flatten the rest.
        panel.spines[["top", "right"]].set_visible(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=2 * len(curves), frameon=False)
    figure.savefig(path, dpi=130)
