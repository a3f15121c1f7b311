"""A verification from start to end: read, serve, score the reference, compare."""

from collections.abc import Sequence

from tqdm import tqdm

from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.storage.files import locate, read_saved
from moelora_plugin.commands import engine_rules, serving
from moelora_plugin.commands.inputs import dtype_name, find_model, serving_dtype
from moelora_plugin.commands.verify import reference
from moelora_plugin.commands.verify.comparison import Comparison
from moelora_plugin.commands.verify.engine import Scores, engine_scores, longest_prompt
from moelora_plugin.commands.verify.merging import merge
from moelora_plugin.commands.verify.prompts import MAX_PROMPT_TOKENS, Prompt, tokenize
from moelora_plugin.commands.verify.report import Report
from moelora_plugin.commands.verify.through_peft import why_not_peft, with_peft
from moelora_plugin.errors import SetupError
from moelora_plugin.settings import HOSTS, CpuMode


def verify(
    name: str, given_model: str | None, prompts: Sequence[Prompt], asked: str, host: str
) -> Report:
    path = locate(name)
    saved = read_saved(path)
    model = find_model(given_model, saved.fields)
    adapter = read_adapter(saved.fields, saved.tensors, model)
    if engine_rules.is_classifier(adapter) or not model.skeleton.can_generate():
        raise SetupError("verify scores text generation only. Use `moelora inspect` on this one.")
    mode, device = serving.choose_device()
    is_latent = getattr(model.config.get_text_config(), "kv_lora_rank", None)
    if host == "sglang" and is_latent and mode is not CpuMode.OFF:
        raise SetupError("SGLang needs a GPU for latent attention. Use one, or --host vllm.")
    is_interpreted = mode is CpuMode.INTERPRET and asked == "auto"
    dtype = serving_dtype("float16" if is_interpreted else asked, model)

    # Whatever can be refused without the weights is refused before they load.
    engine_rules.check_layers(adapter, model)
    if host == "vllm":
        engine_rules.RankFlags().raised_for(adapter).check(adapter)
    engine_rules.gpu_bytes(adapter, model.geometries, dtype)
    reference_dtype = reference.reference_dtype(model)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    longest = longest_prompt(host, positions) if positions else MAX_PROMPT_TOKENS
    sequences, warnings = tokenize(prompts, reference.load_tokenizer(model), longest)
    objection = why_not_peft(saved, adapter, model)

    # The engine has ended before transformers loads, so that one copy of the weights must fit.
    title = f"Running {HOSTS[host]}"
    with tqdm(total=4 * len(sequences), desc=title, leave=False, disable=None) as bar:
        served = engine_scores(
            host, model.source, path, adapter, sequences, dtype_name(dtype), mode
        )
        bar.update(2 * len(sequences))
        bar.set_description("Running transformers")
        loaded = reference.load_model(model, reference_dtype)
        base = reference.scores(loaded, sequences, bar)
        loaded = merge(loaded, adapter, model) if objection else with_peft(loaded, saved)
        expected = Scores(base, reference.scores(loaded, sequences, bar))

    return Report(
        host,
        device,
        dtype_name(dtype),
        dtype_name(reference_dtype),
        objection,
        len(sequences),
        len(base),
        Comparison.of(served, expected),
        {
            side: {"base": float(one.base.mean()), "adapted": float(one.adapted.mean())}
            for side, one in (("engine", served), ("reference", expected))
        },
        adapter.findings.warnings + warnings,
    )
