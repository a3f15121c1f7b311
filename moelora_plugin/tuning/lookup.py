"""Serve the plans that the user has tuned. The rule fills whatever they leave."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from moelora_kernels.launch.tiles import Plan
from moelora_plugin import settings
from moelora_plugin.hookspecs import hookimpl
from moelora_plugin.tuning import store
from moelora_plugin.tuning.plans import logger
from moelora_plugin.tuning.query import PlanQuery


@functools.cache
def _entries(path: Path, query: PlanQuery, modified: int) -> dict[int, store.Entry]:
    """Cached, so that a file is read, and spoken of, once for all of its batch sizes."""
    try:
        entries = store.read(path, query)
    except store.DamagedFileError as error:
        logger.warning(
            "moelora ignores the tuned config %r (%r). Delete it, or run `moelora tune` again.",
            str(path),
            str(error),
        )
        return {}
    logger.info("moelora uses %d tuned plans from %r.", len(entries), str(path))
    return entries


@hookimpl
def moelora_kernel_plan(query: PlanQuery) -> Plan | None:
    path = settings.config_folder() / store.relative_path(query)
    if not os.path.exists(path):
        return None
    entry = _entries(path, replace(query, tokens=1), path.stat().st_mtime_ns).get(query.tokens)
    return entry.plan if entry else None
