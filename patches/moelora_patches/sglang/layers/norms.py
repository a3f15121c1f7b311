"""Norms that an adapter has trained whole. A gain for each token follows the host's norm."""

import functools
import sys
from typing import Any

import torch
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.runtime_context import get_parallel

from moelora_patches.patching import HostMethod, Patches, PatchTarget
from moelora_patches.sglang.layers import ops
from moelora_plugin import settings
from moelora_plugin.adapters.base_model import norm_layer
from moelora_plugin.adapters.shards.linear_shard import LinearShard
from moelora_plugin.pool.derived import has_norm_gain
from moelora_plugin.pool.token_contexts import NormContext

_OFFSETS = {RMSNorm: 0.0, GemmaRMSNorm: 1.0}  # what each adds to its weight
_MARK = "moelora_follows_norms"


def are_served() -> bool:
    """Unasked, only where an adapter without norms pays nothing: in no graph."""
    return settings.serves_norms(default=cuda_graph_fully_disabled())


def is_norm(module: Any) -> bool:
    """Under data-parallel attention, the host does not say whose tokens a norm gets."""
    is_known = type(module) in _OFFSETS and isinstance(module.weight, torch.nn.Parameter)
    return is_known and not get_parallel().attn_dp_enabled


class _Plain:
    """A norm without its adapters, and the step that adds them."""

    def __init__(self, host: Any, scale: HostMethod) -> None:
        self.host, self.forward, self.scale = host, host.forward, scale

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.forward(*arguments, **options)


class Norm:
    context_class = NormContext

    def __init__(self, name: str, host: Any, dtype: torch.dtype) -> None:
        self.host, self._offset = host, _OFFSETS[type(host)]
        self.shard = LinearShard.whole(0, len(host.weight), dtype)
        self.layer = norm_layer(name, len(host.weight))

    def can_scale(self, base: torch.Tensor, trained: torch.Tensor) -> bool:
        return has_norm_gain(trained, base, self._offset, self.shard.dtype)

    def bind(self, context: NormContext) -> None:
        context.module, context.offset = self.host, self._offset
        plain = _Plain(self.host, ops.changing(context.scale))

        def forward(*arguments: Any, **options: Any) -> Any:
            result = plain(*arguments, **options)
            out = result[0] if isinstance(result, tuple) else result  # the other is the residual
            # Or a fusion has quantised it, which counts as a bypass.
            if isinstance(out, torch.Tensor) and out.itemsize > 1:
                plain.scale(out)
            return result

        self.host.forward, self.host.moelora_plain = forward, plain


def _decorate_qk_norm(host_norm: HostMethod) -> HostMethod:
    """The host reads these norms' weights itself, or gives them a row for each head."""

    @functools.wraps(host_norm)
    def apply_qk_norm(q: Any, k: Any, q_norm: Any, k_norm: Any, *rest: Any, **named: Any) -> Any:
        norms = [getattr(one, "moelora_plain", one) for one in (q_norm, k_norm)]
        results = host_norm(q, k, *norms, *rest, **named)
        for norm, out in zip(norms, results, strict=True):
            if isinstance(norm, _Plain):
                norm.scale(out)
        return results

    vars(apply_qk_norm)[_MARK] = True
    return apply_qk_norm


def follow_qk_norms(patches: Patches) -> None:
    """Once the model is built: its module has imported that function under its own name."""
    for name, module in list(sys.modules.items()):
        found = name.startswith("sglang.srt.") and vars(module).get("apply_qk_norm")
        if found and not hasattr(found, _MARK):
            patches.replace(PatchTarget(f"{name}:apply_qk_norm"), _decorate_qk_norm)
