"""Bar charts for the docs."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"llmgate": "#3949ab", "nginx": "#43a047", "vllm-router": "#ef6c00"}
COLOURS |= {"vllm-router, round robin": "#ffb74d", "vllm-router, cache aware": "#ef6c00", "litellm": "#8d8d8d"}
_FIGURE_COLOURS = [COLOURS[name] for name in ("llmgate", "nginx", "vllm-router", "litellm")]
Panel = Mapping[str, Mapping[str, float]]
"""Each group's value for each router."""


def draw(panels: Mapping[str, Panel], path: Path, *, log: bool = False) -> None:
    figure = Figure(figsize=(max(4.6 * len(panels), 7), 3.4), layout="constrained")
    for axes, (title, groups) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        names = [name for name in COLOURS if any(name in group for group in groups.values())]
        width = 0.84 / len(names)
        for offset, name in enumerate(names):
            places = {
                index + (offset - (len(names) - 1) / 2) * width: group[name]
                for index, group in enumerate(groups.values())
                if name in group
            }
            bars = axes.bar(list(places), list(places.values()), 0.95 * width, label=name, color=COLOURS[name], log=log)
            axes.bar_label(bars, fmt=lambda value: f"{value:,.0f}" if value >= 10 else f"{value:.2f}", fontsize=7)
        axes.set_xticks(range(len(groups)), list(groups))
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def draw_ratios(groups: Panel, title: str, path: Path) -> None:
    """One bar for each figure of each group, beside a line at 1."""
    figure = Figure(figsize=(9.2, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(zip(next(iter(groups.values())), _FIGURE_COLOURS, strict=True)):
        places = [index + (offset - 1.5) * 0.21 for index in range(len(groups))]
        bars = axes.bar(places, [group[name] for group in groups.values()], 0.2, label=name, color=colour)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "llmgate"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
