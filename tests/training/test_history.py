"""The summary of a step."""

import numpy as np
import pytest
import torch

import fastbdr


def test_chunked_statistics_equal_those_of_all_losses(monkeypatch):
    monkeypatch.setattr("fastbdr.training.history._CHUNK_SIZE", 300)
    losses = torch.rand(1000) * torch.linspace(1, 9, 1000)
    losses[300:700] = torch.nan  # empties one chunk
    bdr = fastbdr.BDR(1000)
    bdr.record(losses, torch.arange(1000))
    bdr.step()
    (summary,), finite = bdr.history, losses[~losses.isnan()].double().numpy()
    assert summary.recorded == 600
    assert summary.mean == pytest.approx(finite.mean())
    assert summary.variance == pytest.approx(finite.var())
    assert summary.normalized_variance == pytest.approx(np.exp(-finite).var(), rel=1e-5)
    np.testing.assert_array_equal(summary.histogram, fastbdr.analyze(losses).histogram)
