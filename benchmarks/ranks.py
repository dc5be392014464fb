"""The time of a step across ranks: torchrun --nproc-per-node=2 -m benchmarks.ranks"""

import time
from unittest import mock

import torch
import torch.distributed as dist

import fastbdr
from fastbdr.training.sample_store import SampleStore

SAMPLE_COUNT, CLASS_COUNT, BATCH_SIZE, EPOCH_COUNT = 10_000_000, 10, 100_000, 3


def record_epoch(bdr: fastbdr.BDR, logits_by_row: torch.Tensor) -> None:
    """Record the logits of a confident model, with a fifth of the labels wrong."""
    true_labels = logits_by_row.argmax(1)
    for index in bdr.indices().split(BATCH_SIZE):
        rows = index // 5 % len(logits_by_row)
        labels = (true_labels[rows] + (index % 5 == 0)) % CLASS_COUNT
        bdr.cross_entropy(logits_by_row[rows], labels, index)


def measure_step(bdr: fastbdr.BDR) -> tuple[float, float, int]:
    """Return the seconds of the whole step and of its exchange, and the bytes that it gathers."""
    exchange, exchange_seconds = SampleStore.exchange, []

    def time_exchange(*args: object) -> None:
        start = time.perf_counter()
        exchange(*args)
        exchange_seconds.append(time.perf_counter() - start)

    all_gather, byte_counts = dist.all_gather, []

    def count_bytes(outputs: list[torch.Tensor], *args: object) -> None:
        byte_counts.extend(output.nbytes for output in outputs)
        all_gather(outputs, *args)

    with (
        mock.patch.object(SampleStore, "exchange", time_exchange),
        mock.patch.object(dist, "all_gather", count_bytes),
    ):
        dist.barrier()
        start = time.perf_counter()
        bdr.step()
        return time.perf_counter() - start, sum(exchange_seconds), sum(byte_counts)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    logits_by_row = torch.randn(10_007, CLASS_COUNT)
    logits_by_row += 6 * torch.eye(CLASS_COUNT)[torch.arange(len(logits_by_row)) % CLASS_COUNT]
    bdr = fastbdr.BDR(SAMPLE_COUNT, process_group=dist.group.WORLD)
    for _ in range(EPOCH_COUNT):
        record_epoch(bdr, logits_by_row)
        step_seconds, exchange_seconds, byte_count = measure_step(bdr)
        if dist.get_rank() == 0:
            print(bdr.history[-1])
            print(
                f"  {step_seconds:.2f} s, of which {exchange_seconds:.2f} s exchange "
                f"{byte_count / 1e6:.0f} MB"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
