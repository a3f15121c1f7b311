"""Benchmark results as a chart."""

import statistics
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import PercentFormatter

from moelora_plugin.commands.bench.report import layer_setting, setting
from moelora_plugin.commands.bench.results import EngineRun, LayerRow, Results

_COLOURS = {"stock": "#9aa0a6", "moelora": "#1a73e8"}
_LIMIT = "limit set by adapter bytes"


def _style(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_engine(figure: FigureBase, run: EngineRun) -> None:
    axes, places = figure.subplots(), range(len(run.rows))
    for shift, (name, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        if name not in run.columns:
            continue
        shares = [row.shares[name] for row in run.rows]
        bars = axes.bar([at + shift for at in places], shares, 0.38, color=colour, label=name)
        axes.bar_label(
            bars, [f"{s:.0%}" for s in shares], padding=-16, color="white", weight="bold"
        )
    limits = [row.shares.get("limit", float("nan")) for row in run.rows]
    left, right = [at - 0.42 for at in places], [at + 0.42 for at in places]
    axes.hlines(limits, left, right, colors="black", linestyles="dotted", label=_LIMIT)
    axes.set_xticks(places, [row.case.replace(", ", "\n") for row in run.rows])
    axes.set(ylim=(0, 1.14), ylabel="share of base speed")
    axes.set_title(textwrap.fill(f"Whole engine: {run.title}", 110), fontsize=10, parse_math=False)
    axes.legend(ncols=3, loc="upper center", frameon=False)
    _style(axes)


def _draw_layers(figure: FigureBase, rows: list[LayerRow]) -> None:
    """One slice of the grid: the middle rank, the first routing and the most adapters."""
    rank = statistics.median_low({row.rank for row in rows})
    routing, adapters = rows[0].routing, max(row.adapters for row in rows)
    rows = [r for r in rows if (r.rank, r.routing, r.adapters) == (rank, routing, adapters)]
    presets = list(dict.fromkeys(row.preset for row in rows))
    panels = figure.subplots(1, len(presets), sharey=True, squeeze=False)[0]
    for axes, preset in zip(panels, presets, strict=True):
        own = sorted((row for row in rows if row.preset == preset), key=lambda row: row.tokens)
        tokens = [row.tokens for row in own]
        for name, colour in _COLOURS.items():
            axes.semilogx(tokens, [r.shares[name] for r in own], ".-", color=colour, label=name)
        axes.semilogx(tokens, [r.shares["limit"] for r in own], "k:", label=_LIMIT)
        axes.set_title(preset, fontsize=10, parse_math=False)
        axes.set_xlabel("tokens")
        _style(axes)
    panels[0].set(ylabel="share of base speed", ylim=(0, None))
    panels[0].legend(frameon=False, fontsize=8, loc="lower left")
    title = f"One MoE layer: {adapters} adapters of rank {rank}, {routing} routing"
    figure.suptitle(title + layer_setting(rows[0]), parse_math=False)


def save(results: Results, path: Path) -> None:
    count = len(results.engine_runs) + bool(results.layer)
    figure = Figure(figsize=(10, 0.3 + 3.2 * count), layout="constrained")
    parts = iter(figure.subfigures(max(1, count), squeeze=False)[:, 0])
    for run in results.engine_runs.values():
        _draw_engine(next(parts), run)
    if results.layer:
        _draw_layers(next(parts), results.layer)
    figure.supxlabel(setting(results), fontsize=8, color="#5f6368", parse_math=False)
    figure.savefig(path, dpi=110)
