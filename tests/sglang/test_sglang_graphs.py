"""SGLang's own LLaDA2 router and FusedMoE under moelora, at real size and in CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch
from layer_cases import Case

from moelora_kernels.moe.layer import LayerShape, Routing
from moelora_plugin.adapters.ranks import RankLimits

pytestmark = pytest.mark.gpu

SHAPE = LayerShape(256, 8, 2048, 512, torch.bfloat16)  # of LLaDA2.0-mini
GROUPS, CHOSEN_GROUPS, BLOCK, CAPACITY, SCALE = 8, 4, 32, 48, 2.5
ROUTINGS = {"grouped": {}, "block": {"expert_capacity": CAPACITY, "block_size": BLOCK}}
ADAPTERS = [(16, "separate"), (8, "fused"), (16, "shared")]
IDS = [1, 2, 3]  # by slot
TOKENS = (1, BLOCK, 16 * BLOCK)


def sparse_block(routing, base):
    from sglang.srt.model_loader.utils import set_default_torch_dtype
    from sglang.srt.models.llada2 import LLaDA2MoeSparseMoeBlock

    from moelora_patches.sglang.drivers.bare_layer import configure_one_rank

    config = SimpleNamespace(
        model_type="llada2_moe",
        num_experts=SHAPE.experts,
        num_experts_per_tok=SHAPE.top_k,
        hidden_size=SHAPE.hidden,
        moe_intermediate_size=SHAPE.width,
        num_shared_experts=None,
        hidden_act="silu",
        score_function="sigmoid",
        router_dtype="fp32",
        moe_router_enable_expert_bias=True,
        norm_topk_prob=True,
        n_group=GROUPS,
        topk_group=CHOSEN_GROUPS,
        routed_scaling_factor=SCALE,
        **ROUTINGS[routing],
    )
    configure_one_rank()
    with base.down.device, set_default_torch_dtype(SHAPE.dtype):
        block = LLaDA2MoeSparseMoeBlock(0, config).requires_grad_(False)
    block.gate.weight.normal_(0, SHAPE.hidden**-0.5)
    block.gate.expert_bias.normal_(0, 0.05)
    block.experts.w13_weight.data, block.experts.w2_weight.data = base.gate_up, base.down
    return block, config


class Served:
    """The routed half of the block, patched as in an engine."""

    def __init__(self, routing):
        from moelora_patches.sglang.layers.pooled_layers import PooledLayers
        from moelora_patches.sglang.worker.running_model import RunningModel

        self.routing, self.case = routing, Case.make(SHAPE, ADAPTERS, torch.device("cuda", 0))
        self.block, config = sparse_block(routing, self.case.base)
        model = RunningModel(torch.nn.ModuleDict({"moe": self.block.experts}), config, SHAPE.dtype)
        self.layers = PooledLayers(model, self.case.pool, RankLimits(16, 32), len(IDS), max(TOKENS))
        self.block.experts.register_forward_pre_hook(self._keep_choice)

    def _keep_choice(self, layer, arguments):
        self.choice = arguments[1]

    def __call__(self, x):
        return self.block._forward_router_experts(x.clone())  # SGLang's experts overwrite theirs

    def assign(self, adapters):
        self.layers.assign(adapters, IDS, frozenset(["moe"] if any(adapters) else []))

    def routing_of(self, adapters):
        """SGLang's last choice of experts, with the weights that LLaDA2 gives them."""
        experts = self.choice.topk_ids
        if self.routing == "grouped":
            groups = experts // (SHAPE.experts // GROUPS)
            assert max(len(set(own)) for own in groups.tolist()) <= CHOSEN_GROUPS
        else:
            assert max(len(block.unique()) for block in experts.split(BLOCK)) <= CAPACITY
        scores = self.choice.router_logits.sigmoid().gather(1, experts.long())
        slots = experts.new_tensor(adapters) - 1
        return Routing(experts, SCALE * scores / scores.sum(1, keepdim=True), slots)


@pytest.fixture(scope="module", params=ROUTINGS)
def served(request):
    return Served(request.param)


def random_tokens(count):
    return torch.randn(count, SHAPE.hidden, dtype=SHAPE.dtype, device="cuda")


def assert_is_base(served, out, x):
    expected = served.case.reference(x, served.routing_of([0] * len(x)))
    assert (out.float() - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("tokens", TOKENS)
def test_one_graph_serves_whatever_comes_after_its_capture(served, tokens):
    x, graph = random_tokens(tokens), torch.cuda.CUDAGraph()
    served.assign([1] * tokens)
    served(x)
    served.assign([])  # an engine captures before it knows any adapter
    with torch.cuda.graph(graph):
        out = served(x)

    for first, replacement in ((1, (4, "fused")), (2, (16, "separate"))):
        served.case.load(first - 1, *replacement)
        adapters = [(first + token // 3) % (len(IDS) + 1) for token in range(tokens)]
        served.assign(adapters)
        x.copy_(random_tokens(tokens))
        graph.replay()
        # This also holds the adapters' effect above ten times the tolerance.
        error = served.case.check(out, x, served.routing_of(adapters))
        print(f"{served.routing} routing, {tokens} tokens: {error:.4f} from float32")
        served.case.load(first - 1, *ADAPTERS[first - 1])

    served.assign([])
    graph.replay()
    assert_is_base(served, out, x)


def test_outside_a_graph_both_our_experts_and_the_hosts_scale_once(served):
    x, adapters = random_tokens(BLOCK), [token % (len(IDS) + 1) for token in range(BLOCK)]
    served.assign(adapters)
    served.case.check(served(x), x, served.routing_of(adapters))
    served.assign([])
    assert_is_base(served, served(x), x)
