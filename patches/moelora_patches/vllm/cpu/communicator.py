"""The collectives of data parallelism, in which each rank brings another number of rows."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def _own_rows(self, sizes: list[int]) -> slice:
        first = sum(sizes[: self.rank_in_group])
        return slice(first, first + sizes[self.rank_in_group])

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gather(one, dim, sizes) for one in input_]
        return self._gather(input_, dim, sizes)

    def _gather(self, rows: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        """gloo gathers only equal parts, so the ranks add up rows that are otherwise zero."""
        assert dim == 0
        sizes = sizes or [len(rows)] * self.world_size
        whole = rows.new_zeros((sum(sizes), *rows.shape[1:]))
        whole[self._own_rows(sizes)] = rows
        return self.all_reduce(whole)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        assert dim == 0
        sizes = sizes or [len(input_) // self.world_size] * self.world_size
        return self.all_reduce(input_.clone())[self._own_rows(sizes)]
