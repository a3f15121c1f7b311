"""The batch's adapters, as Model Runner V2 asks for them at each step."""

import inspect
import random

import numpy as np
from hosts import needs


@needs("0.35")
def test_a_kept_answer_is_always_the_hosts(mocker):
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.gpu.lora_utils import LoraState

    from moelora_patches.vllm.worker.runner import decorate_inputs

    host = inspect.unwrap(LoraState.make_lora_inputs)
    counted, state, pick = mocker.Mock(wraps=host), LoraState(3), random.Random(0)
    ours, ids, steps = decorate_inputs(counted), ["a", "b", "c"], 600
    places, counts, logits = np.arange(3), np.ones(3, np.int32), np.ones(3, np.int32)
    for _ in range(steps):
        row, change = pick.randrange(3), pick.randrange(8)
        if change == 0:  # the same request comes back, with another version or with none
            number = pick.randrange(3)
            state.remove_request(ids[row])
            adapter = LoRARequest(f"v{number}", number, "path") if number else None
            state.add_request(ids[row], places[row], adapter)
        elif change == 1:
            ids, places = ids[::-1], places[::-1]
        elif change == 2:
            counts[row] = pick.choice([1, 2, 200])
        elif change == 3:
            logits[row] = pick.choice([1, 2])
        assert ours(state, ids, places, counts, logits) == host(state, ids, places, counts, logits)
    assert counted.call_count < steps / 2
