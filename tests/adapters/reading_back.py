"""Take a saved adapter all the way to the pool's form, and read its deltas off the table."""

import struct

import torch

from moelora_kernels.moe.layer import Activation
from moelora_plugin.adapters.base_model import (
    ExpertLayer,
    LinearLayer,
    embedding_layer,
    unknown_layer,
)
from moelora_plugin.adapters.canonical import ExpertGeometry
from moelora_plugin.adapters.loading import read_adapter
from moelora_plugin.adapters.module_names import standard_name
from moelora_plugin.adapters.shards.expert_shard import ExpertShard
from moelora_plugin.adapters.shards.packing import pack
from moelora_plugin.adapters.storage.files import read_saved
from moelora_plugin.adapters.values import scaled_pair

VOCABULARY = 30


class Model:
    """The base model that a `trainers.Base` describes."""

    is_tied = False

    def __init__(self, base):
        activation = Activation(gated=base.gated, interleaved=base.family == "gpt_oss")
        sizes = base.experts, base.hidden, base.width
        self.geometry = ExpertGeometry(
            *sizes, activation, base.family, base.may_be_saved_inputs_first
        )
        local = {expert: expert for expert in range(base.experts)}
        shard = ExpertShard(base.experts, base.hidden, base.width, base.gated, local, slice(None))
        self.shards = {standard_name(base.block.format(n)): shard for n in range(base.layers)}
        self.embedding = torch.arange(VOCABULARY * base.hidden).view(VOCABULARY, -1) / 100
        sizes = {
            "lm_head": (base.hidden, VOCABULARY),
            "layers.0.self_attn.q_proj": (base.hidden, 16),
            "layers.0.mlp.gate": (base.hidden, base.experts),
            "layers.0.linear_attn.in_proj_qkv": (base.hidden, 20),
            "layers.0.mixer.in_proj": (base.hidden, 20),
        }
        self.linears = {name: LinearLayer(name, *size) for name, size in sizes.items()}
        self.linears["embed_tokens"] = embedding_layer("embed_tokens", VOCABULARY, base.hidden)

    def expert_layer(self, saved_block):
        if (name := standard_name(saved_block)) not in self.shards:
            raise unknown_layer(saved_block)
        return ExpertLayer(name, self.geometry)

    def linear_layer(self, saved):
        if (name := standard_name(saved)) not in self.linears:
            raise unknown_layer(saved)
        return self.linears[name]

    def holds(self, saved, leaf, tensor):
        return torch.equal(tensor, self.embedding)


class Loaded:
    def __init__(self, base, saved, dtype=torch.float32):
        """`saved` is a path, or a `trainers.Saved`."""
        if hasattr(saved, "config"):
            fields, tensors = saved.config, saved.tensors
        else:
            files = read_saved(saved)
            fields, tensors = files.fields, files.tensors
        self.base, model = base, Model(base)
        self.adapter = read_adapter(fields, tensors, model)
        self.findings = self.adapter.findings
        self.packed = pack(self.adapter.experts, model.shards, dtype)
        pairs = {name: scaled_pair(one, dtype) for name, one in self.adapter.linears.items()}
        self.linears = {name: b.double() @ a.double() for name, (a, b) in pairs.items()}

    def deltas(self):
        base, data, found = self.base, self.packed.data.double(), {}
        for row, entries in enumerate(self.packed.table.tolist()):
            for name, (a, b, rank, bits) in zip(("gate", "up", "down"), entries, strict=True):
                inputs, outputs = (base.hidden, base.width)[:: -1 if name == "down" else 1]
                if rank:
                    (scale,) = struct.unpack("f", struct.pack("i", bits))
                    a = data[a : a + rank * inputs].view(rank, inputs)
                    b = data[b : b + rank * outputs].view(rank, outputs)
                    found[*divmod(row, base.experts), name] = scale * b.T @ a
        return found

    def distance(self, expected):
        """The largest error in any projection, relative to that projection's own change."""
        deltas = self.deltas()
        assert deltas.keys() == expected.keys()
        return max(float((deltas[k] - v).norm() / v.norm()) for k, v in expected.items())

    def assert_deltas(self, expected):
        assert self.distance(expected) < 1e-5
