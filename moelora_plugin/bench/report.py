"""Benchmark results as text tables."""

import itertools
from collections.abc import Sequence

from moelora_plugin.bench.results import ENGINE_COLUMNS, EngineRun, LayerRow, Results


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in (header, *rows)
    )


def setting(results: Results) -> str:
    return ", ".join([results.card, *(f"{name} {v}" for name, v in results.versions.items())])


def _layer_tables(rows: list[LayerRow]) -> list[str]:
    header = ["tokens", "base us", "stock adds", "moelora adds", "bytes need"]
    header += ["stock", "moelora", "limit"]
    tables = []
    for key, group in itertools.groupby(rows, lambda r: (r.preset, r.rank, r.routing, r.adapters)):
        lines = [
            [
                str(row.tokens),
                f"{row.base_us:.1f}",
                f"{row.stock_us - row.base_us:+.1f}",
                f"{row.moelora_us - row.base_us:+.1f}",
                f"{row.adapter_read_us:.1f}",
                *(f"{share:.0%}" for share in row.shares.values()),
            ]
            for row in group
        ]
        title = "One layer of {}, rank {}, {} routing, adapters: {}".format(*key)
        tables.append(f"{title}\n{_table(header, lines)}")
    wins = sum(row.moelora_us < row.stock_us for row in rows)
    return [*tables, f"moelora is faster than stock in {wins} of {len(rows)} layer cases."]


def _engine_tables(run: EngineRun) -> list[str]:
    speeds = [
        [row.case, f"{row.base_ms:.2f}", *(f"{row.shares[name]:.1%}" for name in ENGINE_COLUMNS)]
        for row in run.rows
    ]
    facts = [
        [name, f"{f.gpu_bytes / 2**30:.2f}", f"{f.adapter_effect:.3f}"]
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
    title = f"Engine: {run.preset}, {run.layers} layers, {run.adapters} adapters of rank {run.rank}"
    return [
        f"{title}\n{_table(['share of base speed', 'base ms', *ENGINE_COLUMNS], speeds)}",
        _table(["engine", "GPU GiB", "adapter moves logprobs by"], facts),
        _table(["adapter load", "tensors", "MiB", "seconds", "peak host memory / file"], loads),
    ]


def render(results: Results) -> str:
    sections = [setting(results)]
    if results.layer:
        sections += _layer_tables(results.layer)
    if results.engine:
        sections += _engine_tables(results.engine)
    return "\n\n".join(sections)
