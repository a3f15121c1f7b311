"""Inkling under its checkpoint's names, which the sweep's PEFT cannot write."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from sglang_engine import start

RANK, ALPHA, NEW_TOKENS, TOLERANCE = 4, 8, 3, 1e-3
PROMPT = [9, 33, 17, 52, 40, 11, 28, 45, 20]
ROWS = "moelora_gate_up_rows"
TRUNK = "base_model.model.language_model"
SINK = "layers.1.mlp.shared_experts"
APART = {"inference_moe_w13_interleaved": False}
OPTIONS = {
    "mode": "interpret",
    "variables": {"TEST_INKLING": "1", "TEST_TORCH_ATTENTION": "1"},
    "dtype": "float32",
    "context_length": 128,
    "attention_backend": "triton",
    "enable_lora": True,
    "max_lora_rank": 8,
    "lora_target_modules": ["all"],
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "sweep")
        from catalogue import recipes
        from from_transformers import FromTransformers

    recipe = recipes("cpu", "sglang")["inkling_mm_model"]
    return FromTransformers(recipe, tmp_path_factory.mktemp("toy"))


class Trained:
    """An adapter, and transformers' model with the same changes."""

    def __init__(self, toy, **fields):
        self.model, self.tensors = copy.deepcopy(toy._model).requires_grad_(False), {}
        self.fields = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | fields
        self.layers = self.model.model.language_model.layers

    def draw(self, name, inputs, outputs, stacks=((), ()), alpha=ALPHA):
        """Gives the change."""
        a = torch.randn(*stacks[0], RANK, inputs) * inputs**-0.5
        b = torch.randn(*stacks[1], outputs, RANK) * 0.2
        for side, factor in zip("AB", (a, b), strict=True):
            self.tensors[f"{TRUNK}.{name}.lora_{side}.weight"] = factor
        return alpha / RANK * b @ a

    def add(self, name, weight, *stacks, **options):
        weight += self.draw(name, *weight.shape[:-3:-1], *stacks, **options)

    def add_fused(self, name, gate, up):
        change = self.draw(name, gate.shape[-1], 2 * gate[..., 0].numel())
        change = change.view(*gate.shape[:-2], -1, gate.shape[-1])
        is_interleaved = self.fields.get(ROWS) == "interleaved"
        gate += change[..., ::2, :] if is_interleaved else change.chunk(2, -2)[0]
        up += change[..., 1::2, :] if is_interleaved else change.chunk(2, -2)[1]

    def sink(self):
        own = self.layers[1].mlp.shared_experts
        return {"w1": own.gate_proj, "w3": own.up_proj, "w2": own.down_proj}

    def load(self, engine, folder):
        folder.mkdir()
        save_file(self.tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.fields))
        return engine.call("load_lora_adapter", lora_name=folder.name, lora_path=str(folder))


def attention_and_dense(toy):
    one, leaves = Trained(toy), {"wq_du": "q", "wk_dv": "k", "wv_dv": "v", "wr_du": "r"}
    for number, layer in enumerate(one.layers):
        for leaf, own in (leaves | {"wo_ud": "o"}).items():
            one.add(f"layers.{number}.attn.{leaf}", getattr(layer.self_attn, f"{own}_proj").weight)
    for leaf, own in {"w1": "gate", "w3": "up", "w2": "down"}.items():
        one.add(f"layers.0.mlp.{leaf}", getattr(one.layers[0].mlp, f"{own}_proj").weight)
    return one


def routed_and_stacked_sink(toy):
    one = Trained(toy)
    routed = one.layers[1].mlp.experts
    gate, up = routed.gate_up_proj.chunk(2, 1)
    blocks = {"layers.1.mlp.experts": {"w1": gate, "w3": up, "w2": routed.down_proj}}
    for block, weights in (blocks | {SINK: one.sink()}).items():
        for leaf, weight in weights.items():
            stacks = (1,), (len(weight),)
            one.add(f"{block}.{leaf}", weight, stacks[::-1] if leaf == "w2" else stacks)
    return one


def wide_sink(toy):
    one = Trained(toy, alpha_pattern={"shared_experts.w3": 16})
    gate, up, down = one.sink().values()
    one.add(f"{SINK}.w1", gate.flatten(0, 1))
    one.add(f"{SINK}.w3", up.flatten(0, 1), alpha=16)
    count, hidden, width = down.shape
    down += torch.stack(one.draw(f"{SINK}.w2", count * width, hidden).chunk(count, 1))
    return one


def one_sink_expert(toy):
    one = Trained(toy)
    for leaf, weight in one.sink().items():
        one.add(f"{SINK}.1.{leaf}", weight[1])
    return one


def fused(toy, rows, in_dense=True, in_sink=True):
    one = Trained(toy, **({ROWS: rows} if rows else {}))
    if in_dense:
        dense = one.layers[0].mlp
        one.add_fused("layers.0.mlp.gate_up_proj", dense.gate_proj.weight, dense.up_proj.weight)
    if in_sink:
        one.add_fused(f"{SINK}.gate_up_proj", one.sink()["w1"], one.sink()["w3"])
    return one


def interleaved_dora_and_norm(toy):
    one = fused(toy, "interleaved", in_sink=False)
    one.fields |= {"use_dora": True, "modules_to_save": ["norm"]}
    dense, norm = one.layers[0].mlp, one.model.model.language_model.norm.weight
    lengths = torch.rand(2 * len(dense.up_proj.weight)) + 0.5
    for first, weight in enumerate((dense.gate_proj.weight, dense.up_proj.weight)):
        weight *= (lengths[first::2] / weight.norm(dim=1))[:, None]
    norm *= torch.rand_like(norm) + 0.5
    one.tensors[f"{TRUNK}.layers.0.mlp.gate_up_proj.lora_magnitude_vector"] = lengths
    one.tensors[f"{TRUNK}.norm.weight"] = norm.data
    return one


def _logprobs(model, tokens):
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0].detach().log_softmax(1)


def assert_match_merged(engine, toy, adapters, folder):
    for name, one in adapters.items():
        is_loaded, cause = one.load(engine, folder / name)
        assert is_loaded, cause
    names = [*adapters, None]
    answers = engine.call(
        "generate",
        input_ids=[PROMPT] * len(names),
        lora_path=names,
        sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=0,
        token_ids_logprob=list(range(64)),
    )
    for name, answer in zip(names, answers, strict=True):
        facts, tokens = answer["meta_info"], PROMPT + answer["output_ids"][:-1]
        steps = [*facts["input_token_ids_logprobs"][1:], *facts["output_token_ids_logprobs"]]
        served = torch.tensor([[value for value, *_ in step] for step in steps])
        base = _logprobs(toy._model, tokens)
        merged = _logprobs(adapters[name].model, tokens) if name else base
        distance, effect = ((merged - one).abs().max().item() for one in (served, base))
        print(f"{name or 'base'}: {distance:.1e} from the merged weights, effect {effect:.2f}")
        assert distance < TOLERANCE and (effect > 100 * TOLERANCE or not name)


@pytest.mark.parametrize(
    "options",
    [
        {"tp_size": 2},
        # With this backend, SGLang parts the sink's gate and up rows.
        {"tp_size": 2, "ep_size": 2, "lora_backend": "triton_v2"},
        {"json_model_override_args": json.dumps({"text_config": APART})},
    ],
    ids=["two ranks", "expert parallel", "sink as a FusedMoE"],
)
def test_each_layout_in_one_batch(toy, tmp_path, options):
    torch.manual_seed(0)
    makers = attention_and_dense, routed_and_stacked_sink, wide_sink, one_sink_expert
    adapters = {make.__name__: make(toy) for make in (*makers, interleaved_dora_and_norm)}
    adapters |= {rows: fused(toy, rows) for rows in ("gate_first", "interleaved")}
    with start(toy.base, tmp_path, **OPTIONS | options) as engine:
        assert_match_merged(engine, toy, adapters, tmp_path)

        with_dora, elsewhere = wide_sink(toy), Trained(toy)
        with_dora.fields["use_dora"] = True
        elsewhere.add("layers.0.mlp.shared_experts.w1", elsewhere.sink()["w1"].flatten(0, 1))
        refused = [
            (fused(toy, None, in_sink=False), "mlp.gate_up_proj' holds gate and up in one"),
            (fused(toy, None, in_dense=False), "experts.gate_up_proj' holds gate and up in one"),
            (with_dora, "take only plain LoRA"),
            (elsewhere, "not a layer of this model"),
        ]
        for number, (one, words) in enumerate(refused):
            is_loaded, cause = one.load(engine, tmp_path / f"refused-{number}")
            assert not is_loaded and words in cause
