"""How the loaders of Accelerate and torchdata post-process a sampler's output.

They shard it again, or discard its first entries on a resume, and offer a sampler no interface to
find that out. So this module looks for their objects in the call stack. If that ever fails,
`Diagnostics.check_coverage` reports the missing samples.
"""

import inspect
from typing import Any, NamedTuple

_WRAPPER_MODULES = ("accelerate.data_loader", "torchdata.stateful_dataloader")


class BatchSharding(NamedTuple):
    """Consecutive runs of `batch_size` entries go to the `world_size` ranks in turn."""

    world_size: int
    batch_size: int
    drop_last: bool


def find_batch_sharding() -> BatchSharding | None:
    """Return how an Accelerate loader among the callers shards the sampler, if one does."""
    for wrapper, _ in _find_wrappers():
        match type(wrapper).__name__:
            case "BatchSamplerShard":
                world_size = wrapper.num_processes
            case "DataLoaderDispatcher":
                world_size = wrapper.state.num_processes
            case _:
                continue
        batch_sampler = _unwrap_skipping(wrapper.batch_sampler)
        batch_size = getattr(batch_sampler, "batch_size", None) or 1
        if wrapper.split_batches:
            batch_size = max(batch_size // world_size, 1)
        if world_size > 1:
            return BatchSharding(world_size, batch_size, getattr(batch_sampler, "drop_last", False))
    return None


def count_skipped_entries() -> int:
    """Return how many entries the callers will discard, from the start of a new iterator."""
    skipped_count = restored_count = 0
    for wrapper, variables in _find_wrappers():
        if type(wrapper).__name__ == "SkipBatchSampler":  # from Accelerate's skip_first_batches
            skipped_count += wrapper.skip_batches * _count_entries_per_batch(wrapper)
        elif type(wrapper).__name__ == "_BatchSamplerIterator":
            restored_count = wrapper.samples_yielded
        elif hasattr(type(wrapper), "_next_index"):  # a StatefulDataLoader's iterator
            entries_per_batch = _count_entries_per_batch(wrapper._index_sampler)
            restored_count = restored_count or wrapper._sampler_iter_yielded * entries_per_batch
            # Workers replay the batches since their last snapshot.
            state = variables.get("next_iter_state") or {}
            skipped_count += state.get("_steps_since_snapshot", 0) * entries_per_batch
    return skipped_count + restored_count


def _find_wrappers() -> list[tuple[Any, Any]]:
    """Return the `self` and the local variables of each calling method, innermost first."""
    wrappers = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_WRAPPER_MODULES):
            wrappers.append((frame.f_locals.get("self"), frame.f_locals))
        frame = frame.f_back
    return wrappers


def _unwrap_skipping(batch_sampler: Any) -> Any:
    while type(batch_sampler).__name__ == "SkipBatchSampler":
        batch_sampler = batch_sampler.batch_sampler
    return batch_sampler


def _count_entries_per_batch(batch_sampler: Any) -> int:
    batch_sampler = _unwrap_skipping(batch_sampler)
    batch_size: int = getattr(batch_sampler, "batch_size", None) or 1
    if type(batch_sampler).__name__ == "BatchSamplerShard" and not batch_sampler.split_batches:
        batch_size *= batch_sampler.num_processes
    return batch_size
