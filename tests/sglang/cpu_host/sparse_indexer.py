"""SGLang's own indexer as on a GPU, with torch for its cache and its choice of tokens."""

from types import SimpleNamespace

import torch
import torch_attention


def _store_keys(indexer, forward_batch, key, **_):
    vars(indexer).setdefault("keys", {}).update(
        zip(forward_batch.out_cache_loc.tolist(), key, strict=True)
    )


def _choose(indexer, *arguments, **_):
    from sglang.srt.model_executor.forward_context import get_attn_backend

    batch, _, queries, weights, _ = arguments[-5:]  # 0.5 has one more in a prefill
    places = get_attn_backend().req_to_token_pool.req_to_token[batch.req_pool_indices]
    counts = [1] * len(queries) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
    parts = places, batch.seq_lens, queries.split(list(counts)), weights.split(list(counts))
    for own, length, query, weight in zip(*parts, strict=True):
        absent = torch.zeros(indexer.head_dim)  # in a dummy step
        keys = torch.stack([indexer.keys.get(place, absent) for place in own[:length].tolist()])
        scores = ((query @ keys.T).relu() * weight).sum(1)
        is_later = torch.ones_like(scores).triu(len(keys) - len(query) + 1).bool()
        best = scores.masked_fill(is_later, -torch.inf).topk(min(indexer.index_topk, len(keys)))
        chosen = torch.zeros_like(is_later).scatter(1, best.indices, True)
        torch_attention.SELECTED.append(chosen)


def install():
    from sglang.kernels.ops.quantization import act_quant_triton
    from sglang.srt.configs import model_config
    from sglang.srt.layers.attention.dsa import dsa_indexer as host
    from sglang.srt.layers.rotary_embedding import get_rope
    from sglang.srt.models import deepseek_v2

    # Only the model knows that it is sparse. The cache and the backend stay the usual ones.
    model_config.is_deepseek_dsa.__code__ = (lambda config: False).__code__  # for all importers
    deepseek_v2.is_deepseek_dsa = lambda config: True
    for name in ("n_heads", "head_dim", "topk"):
        field = f"index_{name}"
        setattr(deepseek_v2, f"get_dsa_{field}", lambda config, f=field: getattr(config, f))
    deepseek_v2.dsa_layer_skips_topk = lambda config, layer: False

    host._is_xpu, host.rotate_activation = True, lambda x: x  # the rotation changes no product
    host.get_rope_wrapper = lambda *sizes, device, **named: get_rope(*sizes, **named)
    host.get_attn_backend = lambda: SimpleNamespace(get_indexer_metadata=lambda *_: object())
    indexer, host_init, host_forward = (
        host.Indexer,
        host.Indexer.__init__,
        host.Indexer.forward_cuda,
    )

    def init(self, *arguments, **options):
        host_init(self, *arguments, **options)
        self.weights_proj.float().params_dtype = torch.float32  # so that no tie is rounded

    def forward(self, x, q_lora, positions, forward_batch, layer_id, return_indices=True):
        return host_forward(self, x, q_lora, positions, forward_batch, layer_id, False)

    indexer.__init__, indexer.forward, indexer._store_index_k_cache = init, forward, _store_keys
    act_quant_triton.act_quant = lambda query, *_: (query, torch.ones(*query.shape[:2], 1))
    indexer._get_topk_paged = indexer._get_topk_ragged = _choose
