"""Where admission attaches to the engine's loop and scheduler. Importing this changes nothing."""

from moelora_patches.patching import Patches, PatchTarget
from moelora_patches.vllm.versions.release import replace_present

_CORE = PatchTarget("vllm.v1.engine.core:EngineCore")
_LOOP = "vllm.v1.engine.core:EngineCoreProc"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_REQUEST = "vllm.v1.request:Request"
_HASH_KEYS = "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys"

_ADD_LORA = PatchTarget(f"{_CORE.path}.add_lora", ("lora_request",))
_REMOVE_LORA = PatchTarget(f"{_CORE.path}.remove_lora", ("lora_id",))
_PIN_LORA = PatchTarget(f"{_CORE.path}.pin_lora", ("lora_id",))
_LIST_LORAS = PatchTarget(f"{_CORE.path}.list_loras")
_WORKER_CALL = PatchTarget(f"{_CORE.path}.collective_rpc")
_ADD_REQUEST = PatchTarget(f"{_CORE.path}.add_request", ("request",))
_POST_STEP = PatchTarget(f"{_CORE.path}.post_step", ("model_executed",))
_CORE_SLEEP = PatchTarget(f"{_CORE.path}.sleep")
_HAS_WORK = PatchTarget(f"{_LOOP}.has_work", since="0.17")
_IS_READY = PatchTarget(f"{_SCHEDULER}._handle_blocked_waiting_request", ("request",), since="0.31")
_FREE_REQUEST = PatchTarget(f"{_SCHEDULER}._free_request", ("request",))
_SCHEDULE = PatchTarget(f"{_SCHEDULER}.schedule", before="0.31")
_ENCODER_INPUTS = PatchTarget(
    f"{_SCHEDULER}._try_schedule_encoder_inputs",
    ("request", "num_computed_tokens", "num_new_tokens", "encoder_compute_budget"),
)
_UPDATE = PatchTarget(f"{_SCHEDULER}.update_from_output", before="0.33")
_NAME_ONLY_HASH_KEYS = PatchTarget(_HASH_KEYS, ("request",), before="0.31")
_SCHEDULER_CLASS = PatchTarget("vllm.config.scheduler:SchedulerConfig.get_scheduler_cls")
_CREATE_CONFIG = PatchTarget("vllm.engine.arg_utils:EngineArgs.create_engine_config")
_SLEEP = PatchTarget("vllm.v1.executor.abstract:Executor.sleep")
_WAKE_UP = PatchTarget("vllm.v1.executor.abstract:Executor.wake_up")

TARGETS = (
    *(_CORE, _ADD_LORA, _REMOVE_LORA, _PIN_LORA, _LIST_LORAS, _WORKER_CALL, _ADD_REQUEST),
    *(_POST_STEP, _HAS_WORK, _IS_READY, _FREE_REQUEST, _SCHEDULE, _UPDATE, _NAME_ONLY_HASH_KEYS),
    *(_SCHEDULER_CLASS, _CREATE_CONFIG, _CORE_SLEEP, _SLEEP, _WAKE_UP, _ENCODER_INPUTS),
    PatchTarget("vllm.config.parallel:ParallelConfig.data_parallel_size_local"),
    PatchTarget(f"{_SCHEDULER}.__init__", ("vllm_config",)),
    PatchTarget(f"{_SCHEDULER}.add_request", ("request",)),
    PatchTarget(f"{_SCHEDULER}.schedule", since="0.31"),
    PatchTarget(f"{_REQUEST}.__init__", ("prompt_token_ids", "pooling_params", "lora_request")),
    PatchTarget("vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding"),
    *(PatchTarget(f"vllm.distributed.parallel_state:get_{kind}_group") for kind in ("tp", "pp")),
    PatchTarget(_HASH_KEYS, since="0.31"),
    PatchTarget(f"{_LOOP}.is_running", since="0.18"),
    PatchTarget(f"{_LOOP}._invoke_utility_method", since="0.17"),
    PatchTarget(f"{_REQUEST}.update_block_hashes", since="0.16"),
    PatchTarget(f"{_REQUEST}Status.WAITING_FOR_STREAMING_REQ"),
    PatchTarget(f"{_SCHEDULER}.finish_requests"),
    PatchTarget("vllm.v1.core.sched.request_queue:create_request_queue", before="0.31"),
    PatchTarget("vllm.outputs:RequestError", ("code", "message"), since="0.33"),
)


def patch(patches: Patches) -> None:
    from moelora_patches.vllm.engine import (
        cpu_limits,
        encoder_turns,
        engine_core,
        scheduler_check,
        workers,
    )
    from moelora_patches.vllm.versions import older_scheduler

    patches.add(_CORE, "moelora_call", engine_core.moelora_call)
    decorators = {
        **dict.fromkeys((_REMOVE_LORA, _PIN_LORA, _LIST_LORAS), engine_core.decorate_lora_call),
        _ADD_LORA: engine_core.decorate_add_lora,
        _WORKER_CALL: engine_core.decorate_worker_call,
        _ADD_REQUEST: engine_core.decorate_add_request,
        _POST_STEP: engine_core.decorate_post_step,
        _CORE_SLEEP: engine_core.decorate_sleep,
        _HAS_WORK: engine_core.decorate_has_work,
        _IS_READY: engine_core.decorate_is_ready,
        _FREE_REQUEST: engine_core.decorate_free_request,
        _ENCODER_INPUTS: encoder_turns.decorate_scheduling,
        _SCHEDULE: older_scheduler.decorate_schedule,
        _UPDATE: older_scheduler.decorate_update,
        _NAME_ONLY_HASH_KEYS: older_scheduler.decorate_hash_keys,
        _SCHEDULER_CLASS: scheduler_check.decorate_scheduler_class,
        _CREATE_CONFIG: cpu_limits.decorate_create_config,
        _SLEEP: workers.decorate_sleep,
        _WAKE_UP: workers.decorate_wake_up,
    }
    replace_present(patches, decorators)
