"""The two kernels of SGLang's `triton` attention in torch, since the interpreter takes minutes."""

import torch
import torch.nn.functional as F

SELECTED = []  # by a sparse indexer, for each request in turn: [queries, keys]


def _attend(q, k, v, scale, cap, sinks, window=-1, by_age=None):
    """The queries are the last of the keys' positions. `by_age` is Inkling's bias."""
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for one in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    ages = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if by_age is not None:
        places = ages.clamp(0, by_age.shape[2]).expand_as(scores)
        scores = scores + F.pad(by_age.transpose(0, 1), (0, 1)).gather(2, places)
    scores = scores.masked_fill(
        (ages < 0) | (ages > (window if window > 0 else len(k))), -torch.inf
    )
    if SELECTED:
        scores = scores.masked_fill(~SELECTED.pop(0), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v)


def _by_age(named, rows):
    return named["aux_tensors"][0][rows] if named.get("aux_tensors") else None


def _extend(q, k, v, out, keys, values, starts, cached, places, mask, is_causal, *rest, **named):
    assert mask is None and is_causal
    rule = rest[4], named.get("logit_cap"), named.get("sinks")
    for index in range(len(starts) - 1):
        new, own = slice(*starts[index : index + 2]), [k, v]
        own = [one[new] for one in own]
        if len(old := places[cached[index] : cached[index + 1]]):
            own = [
                torch.cat([held[old], one]) for held, one in zip((keys, values), own, strict=True)
            ]
        window = named.get("sliding_window_size", -1)
        out[new] = _attend(q[new], *own, *rule, window, _by_age(named, new))


def _decode(q, keys, values, out, cached, places, logits, sums, splits, most, scale, *_, **named):
    for index in range(len(q)):
        old = places[cached[index] : cached[index + 1]]
        rule = scale, named.get("logit_cap"), named.get("sinks"), -1, _by_age(named, [index])
        out[index] = _attend(q[index, None], keys[old], values[old], *rule)[0]


def install():
    from sglang.kernels.ops.attention import decode_attention, extend_attention
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
    from sglang.srt.layers.radix_attention import RadixAttention

    host_forward = RadixAttention.forward

    def forward(layer, q, *arguments, **options):
        """Hunyuan-A13B gives a row for each head, which only the GPU's backends undo."""
        q = q.reshape(-1, layer.tp_q_head_num * layer.qk_head_dim) if q.ndim == 2 else q
        return host_forward(layer, q, *arguments, **options)

    RadixAttention.forward = forward
    TritonAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    extend_attention.extend_attention_fwd, decode_attention.decode_attention_fwd = _extend, _decode
