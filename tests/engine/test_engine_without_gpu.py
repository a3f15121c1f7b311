"""The MOELORA_CPU platform by itself, with the plugin's layers off."""

import math

import pytest
from launching import announcements
from offline import EngineError
from parity import assert_matches_peft


def test_stock_lora_runs_in_the_interpreter_and_the_plugin_stays_out(toys, start):
    toy = toys("qwen3_moe")
    with start(toy, "interpret", selected=False) as engine:
        assert engine.moe_layer_classes() == {"vllm.lora.layers.fused_moe.FusedMoEWithLoRA"}
        assert not announcements(engine.log)
        assert_matches_peft(engine, [toy.case(None), toy.case("per_expert_plain")])


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        ("interpret", {"dtype": "bfloat16"}, "bfloat16 wrongly.*--dtype float16"),
        ("interpret", {"lora_dtype": "bfloat16"}, "bfloat16 wrongly.*--lora-dtype"),
        ("torch", {}, "no plain torch LoRA for experts: set MOELORA=1"),
        ("torch", {"enable_lora": False, "quantization": "fp8"}, "cannot run fp8"),
    ],
)
def test_refuses_at_start_with_the_remedy(toys, start, mode, options, message):
    with (
        pytest.raises(EngineError, match=message),
        start(toys("qwen3_moe"), mode, selected=False, **options),
    ):
        pass


class TestTorchRunner:
    @pytest.fixture(scope="class")
    @classmethod
    def toy(cls, toys):
        # It has a sliding window, attention sinks, expert biases and the clamped activation.
        return toys("gpt_oss")

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, toy, start):
        options = {"enable_lora": False, "dtype": "float32", "max_num_batched_tokens": 32}
        with start(toy, "torch", selected=False, **options) as engine:
            yield engine

    def sample(self, engine, case, copies=1, **sampling):
        answers = engine.call("generate", [case.prompt] * copies, [None] * copies, **sampling)
        return [tokens for tokens, _ in answers]

    def test_chunked_prefill_matches_transformers_in_float32(self, toy, engine):
        assert_matches_peft(engine, [toy.case(None, 70), toy.case(None)], tolerance=1e-3)

    def test_samples_follow_the_distribution(self, toy, engine):
        case, draws = toy.case(None), 400
        best = case.reference.logprobs[len(case.prompt) - 1].topk(3)
        tokens = self.sample(engine, case, draws, max_tokens=1, temperature=0.5, top_k=3)
        counts = [tokens.count([token]) for token in best.indices.tolist()]
        assert sum(counts) == draws
        for count, share in zip(counts, (best.values / 0.5).softmax(0).tolist(), strict=True):
            assert abs(count - draws * share) < 4 * math.sqrt(draws * share * (1 - share))

    def test_a_seed_fixes_the_sample(self, toy, engine):
        options = {"max_tokens": 8, "ignore_eos": True}
        first, second = self.sample(engine, toy.case(None), 2, seed=1, **options)
        assert first == second
        assert [first] != self.sample(engine, toy.case(None), seed=2, **options)

    def test_allowed_tokens_logit_bias_and_min_tokens_apply(self, toy, engine):
        case = toy.case(None)
        assert self.sample(engine, case, max_tokens=2, allowed_token_ids=[9]) == [[9, 9]]
        options = {"temperature": 0, "logit_bias": {7: 50, 8: 30}, "stop_token_ids": [7]}
        assert self.sample(engine, case, min_tokens=2, **options) == [[8, 8, 7]]
