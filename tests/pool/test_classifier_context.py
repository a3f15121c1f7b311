"""A classifier head in the pool, as a recorded graph reads it."""

import pytest
import torch

from moelora_plugin.adapters.canonical import LinearFactors
from moelora_plugin.adapters.shards.classifier_shard import ClassifierShard, fold_classifiers
from moelora_plugin.adapters.shards.interface import Weights
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.adapters.shards.staging import stage
from moelora_plugin.errors import AdapterError
from moelora_plugin.pool.arena import Pool
from moelora_plugin.pool.head_context import ClassifierContext
from moelora_plugin.pool.token_slots import TokenSlots

CPU, DTYPE, INPUTS = torch.device("cpu"), torch.float16, 9
SHARDS = {"score": ClassifierShard(INPUTS, 4)}


def factors(labels):
    return {"score": LinearFactors(torch.randn(2, INPUTS), torch.randn(labels, 2), 0.25, "score")}


def test_a_graph_serves_heads_that_came_after_it():
    torch.manual_seed(0)
    lora, weight, bias = factors(3), torch.randn(1, INPUTS), torch.randn(1)
    added = pack({}, SHARDS, DTYPE, classifiers=fold_classifiers({}, lora, DTYPE))
    heads = fold_classifiers({"score.weight": weight, "score.bias": bias}, {}, DTYPE)
    whole = stage(Weights(classifiers=heads), SHARDS, DTYPE, CPU)
    # The narrow head ends where the arena does.
    pool = Pool(SHARDS, 3, len(added.data) + len(whole.data), DTYPE, CPU)
    pool.arena.fill_(torch.nan)
    context, rows = ClassifierContext("score", SHARDS["score"], pool), TokenSlots(8, CPU)
    x, base = torch.randn(5, INPUTS), torch.randn(5, 3)
    graph = torch.compile(lambda: context.apply(x, base, rows), backend="eager", fullgraph=True)
    assert torch.equal(graph()[:, :3], base)

    pool.place(0, added)
    pool.place(2, whole)
    rows.update([7, 0, 8, 9], [7, 8, 9])  # 8 has no head, and the last row is padding
    with torch.compiler.set_stance("fail_on_recompile"):
        logits = graph()
    change = 0.25 * lora["score"].b @ lora["score"].a @ x[0]
    torch.testing.assert_close(logits[0, :3], base[0] + change, atol=5e-3, rtol=0)
    torch.testing.assert_close(logits[3, :1], weight @ x[3] + bias, atol=5e-3, rtol=0)
    assert torch.equal(logits[[1, 2, 4], :3], base[[1, 2, 4]])


def test_factors_come_on_top_of_a_whole_head():
    lora, saved = factors(3), {"score.weight": torch.randn(3, INPUTS)}
    head = fold_classifiers(saved, lora, torch.float32)["score"]
    expected = saved["score.weight"] + 0.25 * lora["score"].b @ lora["score"].a
    assert head.is_whole
    torch.testing.assert_close(head.rows[:, :INPUTS], expected)
    with pytest.raises(AdapterError, match="do not fit"):
        fold_classifiers(saved, factors(2), DTYPE)
