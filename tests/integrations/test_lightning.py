import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

import fastbdr
from fastbdr.policies.base import Decision
from tests import helpers
from tests.integrations import lightning_runs
from tests.integrations.assertions import assert_resumed_run_matches
from tests.integrations.lightning_runs import EPOCH_COUNT, run_fit
from tests.multiprocess import run_on_two_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

SKIP_LEARNED = {"skip_learned": True}
IS_FLIPPED = helpers.make_blobs(301, noise_rate=0.1)[1]


@pytest.mark.parametrize(
    "bdr_options", [{}, SKIP_LEARNED, {"policy": fastbdr.Periodic(0, 3)}], ids=str
)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_each_epoch_is_validated_and_learning_rate_decays_to_zero(
    tmp_path, bdr_options, accumulation
):
    run = run_fit(
        tmp_path, bdr_options, accumulate_grad_batches=accumulation, num_sanity_val_steps=0
    )
    assert run["validations"] == list(range(EPOCH_COUNT))
    assert len(run["removed_counts"]) == EPOCH_COUNT
    assert run["learning_rate"] == 0
    assert (len(run["batches"]) < 16 * EPOCH_COUNT) == bool(bdr_options)
    helpers.assert_noise_removed(run["keep"], IS_FLIPPED, 0.8)


def test_epoch_longer_than_previous_is_complete(tmp_path):
    class AlternatingPolicy(fastbdr.Periodic):
        def decide(self, stats, state, estimate):
            keep_mask = torch.arange(301) < (100 if state["epoch"] % 2 else 301)
            return Decision(~keep_mask, keep_mask)

    run = run_fit(
        tmp_path, {"policy": AlternatingPolicy()}, val_check_interval=12, num_sanity_val_steps=0
    )
    seen = [sum(len(i) for e, i in run["batches"] if e == epoch) for epoch in range(EPOCH_COUNT)]
    assert seen == [301, 100] * 3
    assert run["validations"] == list(range(EPOCH_COUNT))


@pytest.mark.parametrize(
    "checkpoint_options",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
    ],
    ids=str,
)
def test_resume_from_each_checkpoint_matches_uninterrupted_run(tmp_path, checkpoint_options):
    uninterrupted = run_fit(tmp_path, SKIP_LEARNED, checkpoint_options=checkpoint_options)
    helpers.assert_noise_removed(uninterrupted["keep"], IS_FLIPPED, 0.8)
    for checkpoint in sorted(tmp_path.glob("*.ckpt")):
        resumed = run_fit(tmp_path / checkpoint.stem, SKIP_LEARNED, checkpoint)
        assert len(resumed["batches"]) == len(uninterrupted["batches"]) - int(checkpoint.stem[-3:])
        assert_resumed_run_matches(resumed, uninterrupted)


def test_resume_discards_prefetched_batches(tmp_path):
    uninterrupted = run_fit(tmp_path, {}, checkpoint_options={"every_n_train_steps": 5})
    assert_resumed_run_matches(
        run_fit(tmp_path / "resumed", {}, tmp_path / "step=005.ckpt", worker_count=1), uninterrupted
    )


def test_two_ranks(tmp_path):
    run_on_two_ranks(lightning_runs.__file__, tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    first_epoch = [
        i
        for uninterrupted, _ in ranks
        for epoch, index in uninterrupted["batches"]
        if epoch == 0
        for i in index
    ]
    assert sorted(first_epoch)[1:] == list(range(301))
    assert torch.equal(ranks[0][0]["keep"], ranks[1][0]["keep"])
    for uninterrupted, resumed in ranks:
        assert uninterrupted["learning_rate"] == 0
        helpers.assert_noise_removed(uninterrupted["keep"], IS_FLIPPED, 0.8)
        assert_resumed_run_matches(resumed, uninterrupted)


def test_resume_with_restore_checkpoint_after_setup(tmp_path):
    class LateRestoreStrategy(SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    uninterrupted = run_fit(tmp_path, SKIP_LEARNED, checkpoint_options={"every_n_train_steps": 40})
    resumed = run_fit(
        tmp_path / "resumed",
        SKIP_LEARNED,
        tmp_path / "step=040.ckpt",
        strategy=LateRestoreStrategy(),
    )
    assert_resumed_run_matches(resumed, uninterrupted)
