"""Take an adapter through the engine's checks, and keep what each of them found."""

from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.storage.files import SavedAdapter, locate, read_saved
from moelora_plugin.commands import engine_rules
from moelora_plugin.commands.config_model import ConfigModel
from moelora_plugin.commands.engine_rules import RankFlags
from moelora_plugin.commands.guessed_model import GuessedModel
from moelora_plugin.commands.inputs import dtype_name, find_model, serving_dtype
from moelora_plugin.commands.inspect.coverage import coverage, extras
from moelora_plugin.commands.inspect.report import ExpertSizes, Report
from moelora_plugin.errors import AdapterError, AdapterNotFoundError, SetupError


def inspect(name: str, given_model: str | None, ranks: RankFlags, dtype: str) -> Report:
    report = Report(name)
    try:
        saved = read_saved(locate(name))
        _examine(saved, _model(given_model, saved, report), ranks, dtype, report)
    except AdapterNotFoundError:
        raise
    except AdapterError as error:
        report.refusal = str(error)
    return report


def _model(given: str | None, saved: SavedAdapter, report: Report) -> ConfigModel | None:
    try:
        model = find_model(given, saved.fields)
    except SetupError as error:
        if given is not None:
            raise
        report.doubts.append(str(error))
        return None
    report.model, report.family = model.source, model.family
    return model


def _examine(
    saved: SavedAdapter, model: ConfigModel | None, ranks: RankFlags, asked: str, report: Report
) -> None:
    base = model or GuessedModel(saved)
    try:
        adapter = read_adapter(saved.fields, saved.tensors, base)
    except AdapterError as error:
        if not (isinstance(base, GuessedModel) and base.may_misread):
            raise
        report.doubts.append(f"With sizes guessed from the file: {error}")
        return

    report.layouts, report.warnings = adapter.findings.layouts, adapter.findings.warnings
    if adapter.excluded:
        report.warnings.append(f"The model never runs these modules: {adapter.excluded!r}.")
    sizes = (ExpertSizes(one.experts, one.hidden, one.width) for one in base.geometries.values())
    report.sizes = list(dict.fromkeys(sizes))
    report.coverage, report.heads = coverage(adapter, base.geometries), sorted(adapter.heads)
    report.flags = engine_rules.needed_flags(adapter, ranks, model)
    report.extras, report.variables = extras(adapter), engine_rules.needed_variables(adapter)
    dtype = serving_dtype(asked, model)
    report.dtype = dtype_name(dtype)
    report.gpu_bytes = engine_rules.gpu_bytes(adapter, base.geometries, dtype)
    if model:
        report.doubts += engine_rules.doubts(adapter, model)
        engine_rules.check_layers(adapter, model)
    ranks.check(adapter)
