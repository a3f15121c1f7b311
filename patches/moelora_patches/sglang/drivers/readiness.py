"""A driver's way into SGLang's scheduler process, once its model can run."""

from collections.abc import Callable
from typing import Any

from moelora_patches.patching import HostMethod, Patches, PatchTarget

_CAPTURE = PatchTarget("sglang.srt.model_executor.model_runner:ModelRunner.init_cuda_graphs")


def call_when_ready(action: Callable[[Any], None]) -> None:
    """`action` takes the model runner."""

    def decorate(host_capture: HostMethod) -> HostMethod:
        def init_cuda_graphs(runner: Any, **options: Any) -> None:
            host_capture(runner, **options)
            action(runner)

        return init_cuda_graphs

    Patches().replace(_CAPTURE, decorate)
