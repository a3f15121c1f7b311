"""What the installed release has, by name. Code outside `versions` asks no release number."""

from moelora_patches.vllm.versions.release import since

# The front end and the engine core
REHASHES_BLOCKS = since("0.16")
AWAITS_CALLS_BESIDE_STEPS = since("0.17")
HAS_RUNNING_STATE = since("0.18")
HAS_NOT_FOUND_ERROR = since("0.18")
HAS_REQUEST_ERRORS = since("0.33")
LISTS_OFFLINE_ADAPTERS = since("0.35")

# The LoRA manager and the model runner
WRAPS_EACH_MODULE_ONCE = since("0.22")
SECOND_RUNNER_CAPTURES_ADAPTERS = since("0.24")
SECOND_RUNNER_MAPS_TOWERS = since("0.24")
NEEDS_EXPERT_NAMES = not since("0.26")
SWAPS_CLASSIFIER_HEADS = since("0.33")
KEEPS_LORA_IN_SLEEP = since("0.33")
HAS_EXPERT_RANK_LIMIT = since("0.35")
SECOND_RUNNER_MAPS_DRAFT_LOGITS = since("0.34")
SECOND_RUNNER_COUNTS_ADAPTERS = since("0.35")
HOOKS_ABSORBED_ATTENTION = since("0.35")

# LoRA on experts
HAS_SEQUENCE_PARALLEL_FLAG = since("0.16")
HAS_EXPERT_PARALLEL_LORA = since("0.21")
BUILDS_KERNEL_BEFORE_LORA = since("0.24")  # and so for quantised experts too
GATHERS_SLOTS_WITH_TOKENS = since("0.35")
GATHERS_UNQUANTISED_TOKENS = since("0.36")  # before, only under expert parallelism
SERVES_ALL_TO_ALL = since("0.36")
LIMITS_STEP_AS_CONFIGURED = since("0.35")

# What the platform with no GPU stands in for
FIRST_RUNNER_COUNTS_ADAPTERS = since("0.16")
APPLIES_PLATFORM_DEFAULTS = since("0.17")
MAPS_CACHE_SLOTS_IN_TRITON = since("0.19")
HAS_BACKEND_PRIORITIES = since("0.20")
RETURNS_COMPILATION_TIMES = since("0.20")
PINS_WITHOUT_ASKING = since("0.21") and not since("0.24")
HAS_CPU_BUFFERS = since("0.23")
HAS_FIRST_CPU_RUNNER = not since("0.34")
HAS_RIGHT_TORCH_LORA = since("0.34")
LIMITS_UNGATED_EXPERTS_TO_GPUS = since("0.35")
HAS_CPU_LATENT_ATTENTION = since("0.35")
