"""The number of samples, and its limits."""

import os
from collections.abc import Sized
from contextlib import suppress
from numbers import Integral
from pathlib import Path

from fastbdr.ops.sample_table import SampleTable
from fastbdr.policies import Policy

MAX_SAMPLE_COUNT = 2**32

_WORKING_BYTES_PER_SAMPLE = 16  # an epoch's order, the masks, and a step's temporaries
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def count_samples(data: object) -> int:
    """Return the length of a data set, or `data` itself if it is an integer."""
    if isinstance(data, Integral):
        sample_count = int(data)
    elif isinstance(data, Sized):
        sample_count = len(data)
    else:
        raise TypeError(
            f"data must be a data set with a length, or a sample count, got {type(data).__name__}"
        )
    if not 1 <= sample_count <= MAX_SAMPLE_COUNT:
        raise ValueError(
            f"data must have from 1 to {MAX_SAMPLE_COUNT:,} samples, got {sample_count:,}"
        )
    return sample_count


def check_memory(sample_count: int, policy: Policy) -> None:
    """Raise ValueError if a run cannot fit in memory, where allocating would get it killed."""
    one, two = (sum(value.nbytes for value in policy.create_state(n).values()) for n in (1, 2))
    bytes_per_sample = SampleTable.allocate(1).fields.nbytes + two - one + _WORKING_BYTES_PER_SAMPLE
    limit = _get_memory_limit()
    if sample_count * bytes_per_sample > limit:
        raise ValueError(
            f"data must have at most {limit // bytes_per_sample:,} samples to fit in "
            f"{limit / 1e9:.1f} GB of memory at {bytes_per_sample} bytes each, got {sample_count:,}"
        )


def check_length(dataset: Sized, sample_count: int) -> None:
    """Raise ValueError if the data set has grown or shrunk, which invalidates the indices."""
    if len(dataset) != sample_count:
        raise ValueError(
            f"the data set's length must stay {sample_count:,}, got {len(dataset):,}: BDR "
            "identifies samples by index, so create a new BDR for the changed data set"
        )


def _get_memory_limit() -> int:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # Outside a container the file is absent, or holds "max".
        limit = min(limit, int(_CGROUP_MEMORY_LIMIT.read_text()))
    return limit
