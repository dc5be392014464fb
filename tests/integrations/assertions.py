import pytest
import torch


def assert_resumed_run_matches(resumed, uninterrupted):
    assert (
        resumed["batches"]
        == uninterrupted["batches"][len(uninterrupted["batches"]) - len(resumed["batches"]) :]
    )
    assert torch.equal(resumed["weight"], uninterrupted["weight"])
    assert torch.equal(resumed["keep"], uninterrupted["keep"])


def assert_same_training(actual, expected, tolerance=0):
    """Two Hugging Face trainers have the same parameters and logs; by default, bit for bit."""
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=tolerance, atol=tolerance / 10
    )
    logs = actual.state.log_history, expected.state.log_history
    assert len(logs[1]) > 1
    for entry, expected_entry in zip(*logs, strict=True):
        for key, value in expected_entry.items():
            if not key.endswith(("_runtime", "_per_second", "_flos")):
                assert entry[key] == pytest.approx(value, rel=tolerance, abs=0), key


def get_recorded_losses(bdr):
    return bdr._assess()[0].latest.loss
