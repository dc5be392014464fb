"""Training resumes from the checkpoints that version 0.1.0 wrote."""

from pathlib import Path

import pytest
import torch

from tests import helpers
from tests.integrations import lightning_runs, trainer_runs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
SKIP_LEARNED = {"skip_learned": True}


def assert_run_continues(run, indices, expected):
    """The run begins with the rest of the stored epoch, and completes history and schedule."""
    assert len(expected["indices"]) > 0
    assert indices[: len(expected["indices"])] == expected["indices"].tolist()
    assert run["removed_counts"][: len(expected["removed_counts"])] == expected["removed_counts"]
    assert len(run["removed_counts"]) == 6
    assert run["learning_rate"] == 0


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_resumes(tmp_path):
    run = lightning_runs.run_fit(tmp_path, SKIP_LEARNED, FIXTURES / "lightning.ckpt")
    indices = [i for _, index in run["batches"] for i in index]
    assert_run_continues(run, indices, torch.load(FIXTURES / "lightning_expected.pt"))
    helpers.assert_noise_removed(run["keep"], helpers.make_blobs(301, noise_rate=0.1)[1], 0.8)


def test_trainer_resumes(tmp_path):
    run = trainer_runs.run_training(tmp_path, SKIP_LEARNED, FIXTURES / "trainer" / "checkpoint-111")
    indices = [i for index in run["batches"] for i in index]
    assert_run_continues(run, indices, torch.load(FIXTURES / "trainer_expected.pt"))
    helpers.assert_noise_removed(run["keep"], trainer_runs.IS_FLIPPED, 0.8)
