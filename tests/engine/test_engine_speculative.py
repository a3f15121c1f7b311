"""Speculative decoding through real vLLM against PEFT. Drafts get no adapter."""

import pytest
from drafts import draft_model, eagle, mtp, ngram
from hosts import GPU, needs
from parity import assert_matches_peft

pytestmark = needs("0.36")
# The head has a row for each draft token, and MTP and EAGLE share the target's embedding.
ADAPTERS = ("fused_with_attention", None, "rows_and_head", "embedding_and_head")


def _drafts(llm):
    (counter,) = (one for one in llm.get_metrics() if one.name.endswith("num_draft_tokens"))
    return counter.value


@pytest.mark.parametrize("mode", ["interpret", GPU])
@pytest.mark.parametrize(
    "method",
    [
        mtp,
        *(pytest.param(one, marks=pytest.mark.full_matrix) for one in (ngram, draft_model, eagle)),
    ],
)
def test_answers_match_peft(toys, start, tmp_path, mode, method):
    toy = toys("glm4_moe" if method is mtp else "qwen3_moe")
    config = method(toy, tmp_path / "draft") | {"num_speculative_tokens": 2}
    with start(toy, mode, speculative_config=config, disable_log_stats=False) as engine:
        assert_matches_peft(engine, [toy.case(name, 24) for name in ADAPTERS])
        assert engine.call("with_llm", _drafts) > 0
