import numpy as np
import pytest

import fastbdr
from fastbdr.experiments.mnist import has_second_peak


def test_quick_study_fills_every_table(run_study, data_directory):
    results = run_study("mnist --quick --data", data_directory)
    assert results.complete
    assert len(results.tables) == 9
    methods = ["plain", "Classic", "Auto", "Auto, skip_learned"]
    assert results.tables["The CNN, with SGD"]["columns"] == ["", "published", *methods]
    for method in methods:
        first, second = results.runs["CNN, SGD", method, 0]["epochs"]
        assert first["samples_seen"] == 3000
        assert second["accuracy"] > 0.5
        assert first["training_seconds"] > first["inference_seconds_per_sample"] > 0
    low_effort, high_effort = (
        results.runs[f"tree at effort {e}", "plain", 0]["metrics"] for e in (0.25, 2)
    )
    assert low_effort["distances"] < high_effort["distances"] < 3000
    assert high_effort["accuracy"] > 0.95
    assert results.runs["decision tree", "Auto", 0]["metrics"]["accuracy"] > 0.6
    assert results.page.count("<img") == 60


@pytest.mark.parametrize("outlier_count", [0, 1000])
def test_has_second_peak_distinguishes_peak_from_tail(outlier_count):
    generator = np.random.default_rng(0)
    losses = np.r_[generator.lognormal(-5, 2, 50_000), generator.normal(6, 1, outlier_count)]
    assert has_second_peak(fastbdr.analyze(losses).histogram) == bool(outlier_count)
