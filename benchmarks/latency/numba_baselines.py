"""The rule as hand-written loops, and a lower bound on its time: three sums of the array."""

import numba
import numpy as np


def _filter(losses, alpha):
    total = np.float32(0)
    for i in numba.prange(len(losses)):
        total += losses[i]
    mean = np.float32(total / len(losses))
    count = first = second = np.float32(0)
    for i in numba.prange(len(losses)):
        excess = max(losses[i] - mean, np.float32(0))
        count += np.float32(excess > 0)
        first += excess
        second += excess * excess
    shift = first / count
    threshold = np.float32(mean + shift + alpha * np.sqrt(second / count - shift * shift))
    keep = np.empty(len(losses), np.bool_)
    for i in numba.prange(len(losses)):
        keep[i] = losses[i] < threshold
    return keep


def _sum(losses):
    total = np.float32(0)
    for i in numba.prange(len(losses)):
        total += losses[i]
    return total


filter_serial, sum_serial = (numba.njit(fastmath=True)(f) for f in (_filter, _sum))
filter_parallel, sum_parallel = (
    numba.njit(fastmath=True, parallel=True)(f) for f in (_filter, _sum)
)
