"""The collectives that keep the ranks' replicas of a BDR equal."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_GATHER_CHUNK_SIZE = 1 << 18  # columns over all ranks


class Communicator:
    """Wraps a process group. Every rank of the group must make the same calls."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("process_group must contain this process")
        # The configuration has the form "cuda:nccl" or "cpu:gloo,cuda:gloo".
        devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self._device = "cpu" if "cpu" in devices else group.bound_device_id or devices[0]

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self  # A process group cannot be copied, and weight averaging copies whole modules.

    def all_gather_ints(self, *values: int) -> list[tuple[int, ...]]:
        """Return, for each argument, its value on every rank."""
        gathered = self._all_gather(torch.tensor(values, device="cpu"))
        return [tuple(column) for column in gathered.T.tolist()]

    def all_gather_columns(
        self, fields: Sequence[Tensor], index: Tensor, counts: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Exchange the entries `index` of per-sample tensors, in chunks of bounded size.

        Args:
            fields: int32 tensors of shape [sample_count].
            index: int64 [counts[rank]], the samples that this rank sends.
            counts: The length of `index` on each rank.

        Yields:
            One rank's int64 [n] indices and int32 [len(fields), n] values, in the same order on
            all ranks.
        """
        max_count = max(counts)
        width = min(-(-_GATHER_CHUNK_SIZE // self.world_size), max(max_count, 1))
        buffer = index.new_zeros((1 + len(fields), width), dtype=torch.int32)
        for start in range(0, max_count, width):
            chunk = index[start : start + width]
            buffer[0, : len(chunk)] = chunk
            for field, row in zip(fields, buffer[1:], strict=True):
                torch.index_select(field, 0, chunk, out=row[: len(chunk)])
            for received, count in zip(self._all_gather(buffer), counts, strict=True):
                columns = received[:, : max(count - start, 0)].to(index.device)
                yield columns[0].view(torch.uint32).long(), columns[1:]

    def sum(self, values: Tensor) -> Tensor:
        """Return the elementwise sum of `values` over the ranks."""
        buffer = values.to(self._device, copy=True)
        dist.all_reduce(buffer, group=self.group)
        return buffer.to(values.device)

    def broadcast_mask(self, mask: Tensor) -> Tensor:
        """Return rank 0's bool `mask`."""
        buffer = mask.to(self._device, copy=True).view(torch.uint8)
        dist.broadcast(buffer, dist.get_global_rank(self.group, 0), self.group)
        return buffer.view(torch.bool).to(mask.device)

    def _all_gather(self, local: Tensor) -> Tensor:
        local = local.to(self._device)
        gathered = local.new_empty((self.world_size, *local.shape))
        dist.all_gather(list(gathered), local, self.group)
        return gathered
