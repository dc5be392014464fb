import itertools
import multiprocessing
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from fastbdr import ClusterTreeClassifier


def fit_and_search(x, y, queries):
    tree = ClusterTreeClassifier(effort=0.2).fit(x, y)
    return [*tree.kneighbors(queries), tree.distance_computations(queries), tree.predict(queries)]


def test_results_are_independent_of_thread_count(make_blobs):
    data = make_blobs(1500, 200)[:3]
    with threadpool_limits(1):
        expected = fit_and_search(*data)
    for thread_count in (2, 3):
        with threadpool_limits(thread_count):
            np.testing.assert_equal(fit_and_search(*data), expected)


def test_concurrent_searches_and_fits(make_blobs):
    x, y, queries, _ = make_blobs(1500, 50)
    tree = ClusterTreeClassifier().fit(x, y)
    jobs = [lambda k=k: tree.kneighbors(queries, k) for k in range(1, 13)]
    jobs[::4] = [lambda: fit_and_search(x, y, queries)] * 3
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda job: job(), jobs))
    np.testing.assert_equal(actual, [job() for job in jobs])


def test_fit_and_search_after_fork(make_blobs):
    data = make_blobs(1500, 200)[:3]
    with threadpool_limits(2):
        expected = fit_and_search(*data)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            np.testing.assert_equal(
                pool.apply_async(fit_and_search, data).get(timeout=120), expected
            )


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_keyboard_interrupt_cancels_native_calibration():
    """Without signal checks in the native call, the handler would run once, after its return."""
    x = np.random.default_rng(0).random((5000, 20), np.float32)
    tree, alarms = ClusterTreeClassifier().fit(x, x[:, 0] > 0.5), itertools.count(1)
    expected = tree.kneighbors(x[:100])

    def interrupt_on_third_alarm(*_):
        if next(alarms) == 3:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGALRM, interrupt_on_third_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            tree._index.native.measure_required_parameters(np.zeros(1_000_000, np.int32), 3)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    np.testing.assert_array_equal(tree.kneighbors(x[:100]), expected)
