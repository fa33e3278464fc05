"""Draws the results of a comparison: a row of bars for each workload, with time on the left, memory on the right."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import Result, is_dscc

OURS, PEERS, INK = "#2166ac", "#b4bac2", "#30343a"
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "dscc", "text.color": INK, "axes.edgecolor": INK}


@matplotlib.rc_context(STYLE)
def draw(results: Sequence[Result], file: Path) -> None:
    heights = [len(result.runs) + 1 for result in results]
    figure = Figure(figsize=(8.5, 0.2 * sum(heights) + 0.3 * len(results) + 0.5), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False, height_ratios=heights, width_ratios=[3, 2])
    for result, (left, right) in zip(results, rows, strict=True):
        sides = sorted(result.runs, key=lambda side: (not is_dscc(side), result.time(side)))
        _bars(left, {side: result.times(side) for side in sides})
        _bars(right, {side: result.peaks(side) for side in sides})
        left.set_title(f"{result.work}: step, ms", loc="left", fontsize=10, fontweight="bold")
        right.set_title("peak memory above the imports, MB", loc="left", fontsize=9)
        right.set_yticks([])
        if result.limit:
            left.axvline(result.limit, color="#d6604d", linestyle="--", linewidth=1.2)
    caption = "Shorter is better. Bars are medians, and whiskers the least and the greatest round."
    if any(result.limit for result in results):
        caption += " Dashed: the matmul limit."
    figure.supxlabel(caption, fontsize=8)
    figure.savefig(file, dpi=150, metadata={"Date": None})


def _bars(axes: Axes, values: Mapping[str, Sequence[float]]) -> None:
    for side, rounds in values.items():
        middle = median(rounds)
        whisker = [[middle - min(rounds)], [max(rounds) - middle]]
        color = OURS if is_dscc(side) else PEERS
        axes.barh(side, middle, 0.7, xerr=whisker, color=color, error_kw={"ecolor": INK, "elinewidth": 0.9})
        axes.annotate(f"{middle:.0f}", (max(rounds), side), (4, 0), textcoords="offset points", va="center")
    axes.set(xlim=(0, 1.14 * max(map(max, values.values()))), ylim=(len(values) - 0.4, -0.6), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
