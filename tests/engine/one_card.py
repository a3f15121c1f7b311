"""A worker for ranks that share one GPU. NCCL refuses that, so they meet over gloo, on the CPU."""

import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker


class Communicator(DeviceCommunicatorBase):
    def _of_all_ranks(self, tensor):
        own = tensor.cpu().contiguous()
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        torch.distributed.all_gather(parts, own, self.cpu_group)
        return [part.to(tensor.device) for part in parts]

    def all_reduce(self, input_):
        return sum(self._of_all_ranks(input_))

    def all_gather(self, input_, dim=-1):
        return torch.cat(self._of_all_ranks(input_), dim)

    def gather(self, input_, dst=0, dim=-1):
        whole = self.all_gather(input_, dim)
        return whole if self.rank_in_group == dst else None


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.local_rank, current_platform.dist_backend = 0, "gloo"
        current_platform.get_device_communicator_cls = lambda: f"{__name__}.Communicator"
        super().init_device()
