"""A state dict on its way to the workers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling import tensor_payload
from moelora_plugin.scheduling.tensor_payload import Inbox, TensorPayload, unpack

shapes = st.lists(st.integers(0, 5), max_size=3)
dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


def send(state_dict, config):
    sent, inbox = TensorPayload(state_dict, config), Inbox()
    for piece in sent.pieces():
        assert len(piece) <= tensor_payload.PIECE_BYTES
        inbox.receive("label", sent.size, piece)
    return unpack(inbox.take("label"))


@given(st.dictionaries(st.text(max_size=5), st.tuples(shapes, dtypes), max_size=5), st.booleans())
@settings(derandomize=True, deadline=None)
def test_tensors_arrive_as_they_were_sent(kinds, are_views):
    torch.manual_seed(0)
    tensors = {key: torch.randn(shape).to(dtype) for key, (shape, dtype) in kinds.items()}
    if are_views:
        tensors = {key: one.permute([*reversed(range(one.ndim))]) for key, one in tensors.items()}
    with pytest.MonkeyPatch.context() as small:
        small.setattr(tensor_payload, "PIECE_BYTES", 24)
        arrived = send({key: one.requires_grad_() for key, one in tensors.items()}, {"r": 1})
    torch.testing.assert_close(dict(arrived.tensors), tensors, rtol=0, atol=0)
    sent = TensorPayload(tensors, {"r": 1})
    assert sent.whole().numpy().tobytes() == b"".join(sent.pieces())


def test_a_config_arrives_as_peft_would_save_it():
    fields = send({}, LoraConfig(r=3, target_modules=["b", "a"], use_rslora=True)).fields
    assert (fields["r"], fields["use_rslora"], fields["peft_type"]) == (3, True, "LORA")
    assert fields["target_modules"] == ["a", "b"]


@pytest.mark.parametrize(
    ("state_dict", "config", "words"),
    [
        ({"a": [1.0]}, {}, "a list under 'a'.*get_peft_model_state_dict"),
        ({"a": torch.ones(2).to_sparse()}, {}, "'a' is sharded or sparse"),
        ({"a": torch.ones(2, device="meta")}, {}, "an empty shell"),
        ({"a": torch.ones(2, dtype=torch.complex64)}, {}, "complex64"),
        (torch.nn.Identity(), {}, "not a Identity"),
        ({}, "adapter_config.json", "a LoraConfig or its dict"),
        ({}, {"r": object()}, "could not be an adapter_config.json"),
    ],
)
def test_mistakes_are_named(state_dict, config, words):
    with pytest.raises(AdapterError, match=words):
        TensorPayload(state_dict, config)


def test_a_payload_that_lacks_a_piece_is_not_read():
    inbox = Inbox()
    inbox.receive("label", 16, bytes(8))
    with pytest.raises(AdapterError, match="no memory"):
        inbox.take("label")
