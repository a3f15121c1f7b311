"""What on-policy training needs of real vLLM: batch invariance, and the routes that tokens took."""

import random
from dataclasses import replace

import pytest
import torch
from hosts import GPU, needs
from launching import PREFIX_CACHING
from parity import assert_matches_peft
from toy_models import MAX_LENGTH, VOCABULARY

pytestmark = needs("0.35")
ADAPTERS = ("fused_with_attention", None, "whole_router", "dora_head", "per_expert")


@pytest.fixture(scope="module")
def toy(toys):
    return toys("qwen3_moe")


def _admit_cpu_attention():
    from moelora_patches.vllm.cpu.ops.attention import TorchAttentionBackend

    TorchAttentionBackend.supports_batch_invariance = lambda: True


@pytest.fixture(scope="module", params=["interpret", GPU])
def engine(request, toy, start):
    options = {"max_loras": 4, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
    options |= {"enable_return_routed_experts": True, "variables": {"VLLM_BATCH_INVARIANT": "1"}}
    options["before"] = None if request.param == "gpu" else _admit_cpu_attention
    with start(toy, request.param, **options | PREFIX_CACHING) as engine:
        yield engine


def test_invariant_answers_match_peft(toy, engine):
    assert "fused to 2048 tokens" in engine.log.read_text()
    assert "staged to" not in engine.log.read_text()
    assert_matches_peft(engine, [toy.case(name) for name in ADAPTERS])
    assert_matches_peft(engine, [toy.case(None)])


def _routes(llm, prompt, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    (result,) = llm.generate(
        {"prompt_token_ids": prompt},
        SamplingParams(temperature=0, max_tokens=3, ignore_eos=True),
        lora_request=adapter and LoRARequest(*adapter),
    )
    return result.outputs[0].routed_experts.tolist()


def reference_routes(model, tokens):
    """[tokens, layers, top_k], in order of the experts' numbers."""
    chosen = []
    experts = [one for one in model.modules() if type(one).__name__.endswith("Experts")]
    hooks = [
        one.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for one in experts
    ]
    with torch.no_grad():
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values


def test_the_returned_routes_are_those_of_the_adapted_routers(toy, engine):
    """One name gets other weights, and its prompt's first block is in the prefix cache."""
    for case in toy.cases_of_one_prompt(["whole_router", None, "all_linear"], 20).values():
        adapter = case.adapter and ("policy", engine.number("policy"), case.path)
        if adapter:
            engine.add("policy", case.path, load_inplace=True)
        tokens = case.prompt + case.continuation[:-1]
        for _ in range(2):
            routes = torch.tensor(engine.call("with_llm", _routes, case.prompt, adapter))
            assert torch.equal(
                routes.sort().values, reference_routes(toy.model(case.adapter), tokens)
            )
        is_as_base = torch.equal(routes.sort().values, reference_routes(toy.model(None), tokens))
        assert is_as_base == (adapter is None)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["gpu"], indirect=True)  # the CPU's attention is not invariant
@pytest.mark.parametrize("adapter", ADAPTERS[:2])
def test_a_request_has_the_same_bits_in_any_batch(toy, engine, adapter):
    case, rng = toy.case(adapter, 4), random.Random(0)
    (alone,) = engine.generate([case])
    for lengths in ([4], [24] * 4, [MAX_LENGTH - 12] * 11):
        others = [
            replace(toy.case(ADAPTERS[2 + n % 3]), prompt=rng.choices(range(1, VOCABULARY), k=size))
            for n, size in enumerate(lengths)
        ]
        assert engine.generate([*others, case])[-1] == alone
