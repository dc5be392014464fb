"""The exchange that makes all ranks' samples and overrides equal."""

from fastbdr.training.communicator import Communicator
from fastbdr.training.overrides import UserOverrides
from fastbdr.training.sample_store import SampleStore


def exchange_updates(
    communicator: Communicator, store: SampleStore, overrides: UserOverrides
) -> int:
    """All-gather the unsent rows and overrides. Where ranks conflict, all store the same winner.

    Returns:
        The largest number of rows that one rank has trained on in this step.
    """
    recorded, overridden = store.get_unsent_indices(), overrides.get_unsent_indices()
    recorded_counts, overridden_counts, class_counts, *counters = communicator.all_gather_ints(
        len(recorded),
        len(overridden),
        store.positions.get_allocated_class_count(),
        store.get_batch_count(),
        store.get_max_batch_size(),
        store.get_trained_row_count(),
    )
    store.exchange(communicator, recorded, recorded_counts)
    store.positions.exchange(communicator, recorded, recorded_counts, class_counts)
    if any(overridden_counts):
        overrides.exchange(communicator, overridden, overridden_counts)
        store.set_keep_mask(overrides.apply_overrides(store.keep_mask))
    batch_count, max_batch_size, trained_row_count = map(max, counters)
    store.set_counters(batch_count, max_batch_size)
    return trained_row_count
