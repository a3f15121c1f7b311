"""Benchmark results as text tables."""

import itertools
from collections.abc import Iterator
from dataclasses import astuple

from moelora_plugin.commands.bench.results import EngineRow, EngineRun, LayerRow, LoadRow, Results
from moelora_plugin.commands.bench.swap import report as swap_report
from moelora_plugin.commands.bench.tables import table


def setting(results: Results) -> str:
    return ", ".join([results.card, *(f"{name} {v}" for name, v in results.versions.items())])


def layer_setting(row: LayerRow) -> str:
    """What differs from the defaults, to end a title."""
    named = {"slots": row.slots, "max rank": row.max_rank, "base": row.base}
    named["stock"] = row.peer and f"SGLang's {row.peer}"
    return "".join(f", {name}: {value}" for name, value in named.items() if value)


def _layer_cells(row: LayerRow, plans: list[str]) -> list[tuple[str, object]]:
    return [
        ("tokens", row.tokens),
        ("base us", f"{row.base_us:.1f}"),
        ("stock adds", f"{row.stock_us - row.base_us:+.1f}"),
        ("moelora adds", f"{row.moelora_us - row.base_us:+.1f}"),
        ("bytes need", f"{row.adapter_read_us:.1f}"),
        *((name, f"{share:.0%}") for name, share in row.shares.items()),
        *((f"stock's {one} plan adds", f"{row.plans_us[one] - row.base_us:+.1f}") for one in plans),
    ]


def _layer_tables(rows: list[LayerRow]) -> Iterator[str]:
    for key, group in itertools.groupby(
        rows, lambda r: (r.preset, r.rank, r.routing, r.adapters, layer_setting(r))
    ):
        own = list(group)
        plans = [name for name in own[0].plans_us if all(name in row.plans_us for row in own)]
        title = "One layer of {}, rank {}, {} routing, adapters: {}{}".format(*key)
        yield f"{title}\n" + table(_layer_cells(r, plans if len(plans) > 1 else []) for r in own)
    wins = sum(row.moelora_us < row.stock_us for row in rows)
    yield f"moelora is faster than stock in {wins} of {len(rows)} layer cases."


def _share(row: EngineRow, name: str) -> str:
    ends = "-".join(f"{100 * end:.0f}" for end in row.spread.get(name, ()))
    spread = f" ({ends})" if name in row.spread else ""
    return f"{row.shares[name]:.1%}{spread}" if name in row.shares else ""


def _serving_table(run: EngineRun) -> str:
    headings = ["", "tokens/s", "first token ms, p50", "p99", "per token ms, p50", "p99"]
    return table(
        zip(headings, [f"{row.case}: {name}", *(f"{v:.1f}" for v in astuple(one))], strict=True)
        for row in run.rows
        for name, one in row.serving.items()
        if not row.case.startswith(("decode", "first token"))
    )


def _speed_table(run: EngineRun) -> str:
    headings = {"stock": "stock adds ms", "moelora": "moelora adds", "limit": "bytes need"}
    added = [name for name in headings if all(name in row.added_ms for row in run.rows)]
    return table(
        [
            ("share of base speed", row.case),
            ("base ms", f"{row.base_ms:.2f}"),
            *((name, _share(row, name)) for name in run.columns),
            *((headings[name], f"{row.added_ms[name]:.2f}") for name in added),
        ]
        for row in run.rows
    )


def _peak(row: LoadRow) -> str:
    return f"{row.peak_bytes / row.file_bytes:.2f}" if row.peak_bytes else "unknown"


def _engine_tables(scenario: str, run: EngineRun) -> Iterator[str]:
    yield f"Engine, scenario {scenario}: {run.title}\n{_speed_table(run)}"
    yield _serving_table(run)
    yield table(
        [
            ("engine", name),
            ("GPU GiB", f"{f.gpu_bytes / 2**30:.2f}"),
            ("adapter moves logprobs by", f"{f.adapter_effect:.3f}"),
            ("experts met", "unknown" if f.experts_met is None else f"{f.experts_met:.0%}"),
            ("start s", "" if f.start_seconds is None else f"{f.start_seconds:.0f}"),
            ("backend", f.backend or ""),
        ]
        for name, f in run.facts.items()
    )
    yield table(
        [
            ("adapter load", row.engine),
            ("tensors", f"{row.tensors:,}"),
            ("MiB", f"{row.file_bytes / 2**20:.0f}"),
            ("seconds", f"{row.seconds:.3f}"),
            ("peak CPU memory / file", _peak(row)),
        ]
        for row in run.loads
    )


def render(results: Results) -> str:
    sections = [setting(results)]
    if results.layer:
        sections += _layer_tables(results.layer)
    for scenario, run in results.engine_runs.items():
        sections += _engine_tables(scenario, run)
    if results.swap:
        sections += swap_report.sections(results.swap)
    return "\n\n".join(filter(None, sections))
