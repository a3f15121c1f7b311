"""Benchmark results as text tables."""

import itertools
from dataclasses import astuple

from moelora_plugin.commands.bench.results import EngineRow, EngineRun, LayerRow, Results
from moelora_plugin.commands.bench.swap import report as swap_report
from moelora_plugin.commands.bench.tables import table


def setting(results: Results) -> str:
    return ", ".join([results.card, *(f"{name} {v}" for name, v in results.versions.items())])


def layer_setting(row: LayerRow) -> str:
    """What differs from the defaults, to end a title."""
    named = {"slots": row.slots, "max rank": row.max_rank, "base": row.base}
    named["stock"] = row.peer and f"SGLang's {row.peer}"
    return "".join(f", {name}: {value}" for name, value in named.items() if value)


def _layer_tables(rows: list[LayerRow]) -> list[str]:
    header = ["tokens", "base us", "stock adds", "moelora adds", "bytes need"]
    header += ["stock", "moelora", "limit"]
    tables = []
    for key, group in itertools.groupby(
        rows, lambda r: (r.preset, r.rank, r.routing, r.adapters, layer_setting(r))
    ):
        own = list(group)
        plans = [name for name in own[0].plans_us if all(name in row.plans_us for row in own)]
        plans = plans if len(plans) > 1 else []
        lines = [
            [
                str(row.tokens),
                f"{row.base_us:.1f}",
                f"{row.stock_us - row.base_us:+.1f}",
                f"{row.moelora_us - row.base_us:+.1f}",
                f"{row.adapter_read_us:.1f}",
                *(f"{share:.0%}" for share in row.shares.values()),
                *(f"{row.plans_us[name] - row.base_us:+.1f}" for name in plans),
            ]
            for row in own
        ]
        title = "One layer of {}, rank {}, {} routing, adapters: {}{}".format(*key)
        headings = [*header, *(f"stock's {name} plan adds" for name in plans)]
        tables.append(f"{title}\n{table(headings, lines)}")
    wins = sum(row.moelora_us < row.stock_us for row in rows)
    return [*tables, f"moelora is faster than stock in {wins} of {len(rows)} layer cases."]


def _share(row: EngineRow, name: str) -> str:
    spread = (
        f" ({'-'.join(f'{100 * end:.0f}' for end in row.spread[name])})"
        if name in row.spread
        else ""
    )
    return f"{row.shares[name]:.1%}{spread}" if name in row.shares else ""


def _serving_table(run: EngineRun) -> list[str]:
    lines = [
        [f"{row.case}: {name}", *(f"{value:.1f}" for value in astuple(serving))]
        for row in run.rows
        for name, serving in row.serving.items()
        if not row.case.startswith(("decode", "first token"))
    ]
    header = ["", "tokens/s", "first token ms, p50", "p99", "per token ms, p50", "p99"]
    return [table(header, lines)] if lines else []


def _speed_table(run: EngineRun) -> str:
    headings = {"stock": "stock adds ms", "moelora": "moelora adds", "limit": "bytes need"}
    added = [name for name in headings if all(name in row.added_ms for row in run.rows)]
    lines = [
        [
            row.case,
            f"{row.base_ms:.2f}",
            *(_share(row, name) for name in run.columns),
            *(f"{row.added_ms[name]:.2f}" for name in added),
        ]
        for row in run.rows
    ]
    header = ["share of base speed", "base ms", *run.columns, *(headings[name] for name in added)]
    return table(header, lines)


def _engine_tables(scenario: str, run: EngineRun) -> list[str]:
    facts = [
        [
            name,
            f"{f.gpu_bytes / 2**30:.2f}",
            f"{f.adapter_effect:.3f}",
            "unknown" if f.experts_met is None else f"{f.experts_met:.0%}",
            "" if f.start_seconds is None else f"{f.start_seconds:.0f}",
            f.backend or "",
        ]
        for name, f in run.facts.items()
    ]
    loads = [
        [
            row.engine,
            f"{row.tensors:,}",
            f"{row.file_bytes / 2**20:.0f}",
            f"{row.seconds:.3f}",
            f"{row.peak_bytes / row.file_bytes:.2f}" if row.peak_bytes else "unknown",
        ]
        for row in run.loads
    ]
    facts_header = ["engine", "GPU GiB", "adapter moves logprobs by", "experts met"]
    facts_header += ["start s", "backend"]
    load_header = ["adapter load", "tensors", "MiB", "seconds", "peak CPU memory / file"]
    return [
        f"Engine, scenario {scenario}: {run.title}\n{_speed_table(run)}",
        *_serving_table(run),
        table(facts_header, facts),
        *([table(load_header, loads)] if loads else []),
    ]


def render(results: Results) -> str:
    sections = [setting(results)]
    if results.layer:
        sections += _layer_tables(results.layer)
    for scenario, run in results.engine_runs.items():
        sections += _engine_tables(scenario, run)
    if results.swap:
        sections += swap_report.sections(results.swap)
    return "\n\n".join(sections)
