"""A KV connector that moves nothing, and notes what a real one would key its blocks by."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class Nothing(KVConnectorMetadata):
    pass


class Noting(KVConnectorBase_V1):
    def on_new_request(self, request):
        request.hashes_on_arrival = len(request.block_hashes)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        request.looked_up = [one.hex() for one in request.block_hashes]
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def request_finished(self, request, block_ids):
        names = "looked_up", "hashes_on_arrival"
        return False, {name: getattr(request, name, None) for name in names}

    def _ignore(self, *arguments, **options):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
    update_state_after_alloc = _ignore


def ask(llm, prompt, adapter, params=None):
    """What the engine would pass to a decoding one, or the reason for which the request failed."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    sampling = SamplingParams(max_tokens=1, extra_args=params and {"kv_transfer_params": params})
    request = LoRARequest("policy", 1, adapter, load_inplace=True)
    (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, lora_request=request)
    output = result.outputs[0]
    return output.stop_reason if output.finish_reason == "error" else result.kv_transfer_params
