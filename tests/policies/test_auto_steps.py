"""Auto's steps, on the logits of a frozen model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import fastbdr
from fastbdr.policies import auto_update, subsample
from tests.policies.helpers import compute_removal_f1, flip_labels, make_logits

SAMPLE_COUNT, CLASS_COUNT = 2000, 10


class FrozenRun:
    def __init__(self, sample_count=SAMPLE_COUNT, class_count=CLASS_COUNT, noise_rate=0.2):
        self.true_labels = torch.arange(sample_count) % class_count
        self.labels, self.is_wrong = flip_labels(self.true_labels, noise_rate)
        self.logits = make_logits(self.true_labels, class_count)
        self.bdr = fastbdr.BDR(sample_count)

    def run_epochs(self, count, logits=None, index=None):
        logits = self.logits if logits is None else logits
        index = torch.arange(len(logits)) if index is None else index
        for _ in range(count):
            self.bdr.cross_entropy(logits[index], self.labels[index], index)
            self.bdr.step()
        return self.bdr.keep


def test_removal_ramps_up_from_second_epoch():
    run = FrozenRun()
    assert run.run_epochs(1).all()
    assert run.is_wrong[~run.run_epochs(1)].all()
    run.run_epochs(6)
    first, second, *_, last = run.bdr.history
    assert "may be" in first.reason
    assert second.removed == pytest.approx(last.removed / 2, rel=0.1)
    assert "probably" in last.reason
    assert compute_removal_f1(run.bdr, run.is_wrong) > 0.95


def test_clean_samples_are_scored_and_outliers_reported():
    run = FrozenRun(noise_rate=0)
    run.logits[7] = 2 * run.logits[7].roll(1)
    assert run.run_epochs(5).all()
    assert "the top 1 scores stand out" in run.bdr.history[-1].reason
    assert run.bdr.suspects(1)[0].index == 7


@pytest.mark.parametrize("count", [20, None], ids=["some", "all"])
def test_sample_returns_when_model_agrees(count):
    run = FrozenRun()
    returning = (~run.run_epochs(6)).nonzero()[:count, 0]
    agreed = run.true_labels.index_copy(0, returning, run.labels[returning])
    keep = run.run_epochs(3, make_logits(agreed, CLASS_COUNT))
    assert keep[returning].all()
    assert count is None or (~keep).sum() > 300


def test_late_finding_must_repeat():
    run = FrozenRun()
    agreeing_logits = make_logits(run.labels, CLASS_COUNT)
    run.run_epochs(6, agreeing_logits)
    run.run_epochs(1)
    assert not run.bdr.flagged.any()
    run.run_epochs(3)
    assert compute_removal_f1(run.bdr, run.is_wrong) > 0.8


def test_unlearned_class_is_kept():
    run = FrozenRun()
    run.logits[:, 3] = -5
    keep = run.run_epochs(6)
    assert keep[run.labels == 3].all()
    assert (~keep)[run.is_wrong & (run.labels != 3) & (run.true_labels != 3)].float().mean() > 0.9


@pytest.mark.parametrize("class_count", [2, 3, 10, 100])
def test_random_logits_remove_nothing(class_count):
    run = FrozenRun(class_count=class_count)
    assert run.run_epochs(5, 20 * torch.randn(SAMPLE_COUNT, class_count)).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("count", [500, SAMPLE_COUNT], ids=["some", "all"])
def test_nonfinite_logits_change_no_score(value, count):
    run = FrozenRun()
    before = run.run_epochs(3)
    scores = run.bdr.scores
    broken = run.logits.index_fill(0, torch.arange(count), value)
    assert run.run_epochs(1, broken)[:count][before[:count]].all()
    assert run.bdr.scores[:count].equal(scores[:count])
    run.run_epochs(4)
    assert run.bdr.scores.isfinite().all()
    assert compute_removal_f1(run.bdr, run.is_wrong) > 0.95


def test_diverged_step_is_forgotten():
    run = FrozenRun()
    run.run_epochs(4)
    run.run_epochs(1, 1e30 * torch.randn(SAMPLE_COUNT, CLASS_COUNT))
    run.run_epochs(12)
    assert compute_removal_f1(run.bdr, run.is_wrong) > 0.95


def test_only_recorded_samples_are_removed():
    run = FrozenRun()
    run.run_epochs(1, index=torch.arange(1500))
    keep = run.run_epochs(6, index=torch.arange(1000).repeat_interleave(2))
    assert keep[1000:].all()
    assert (~keep)[:1000][run.is_wrong[:1000]].float().mean() > 0.8


@pytest.mark.parametrize("absent", [0, 100])
def test_subsample_is_not_aliased_by_periodic_noise(monkeypatch, absent):
    monkeypatch.setattr(subsample, "MAX_SUBSAMPLE_SIZE", 4000)
    monkeypatch.setattr(auto_update, "CHUNK_SIZE", 3000)
    run = FrozenRun(sample_count=20_000)
    # Every fifth label is wrong, which a subsample of every fifth sample would miss or exaggerate.
    run.true_labels = torch.randint(CLASS_COUNT, (20_000,))
    run.is_wrong = torch.arange(20_000) % 5 == 0
    run.labels = flip_labels(run.true_labels, 1)[0].where(run.is_wrong, run.true_labels)
    run.run_epochs(7, make_logits(run.true_labels, CLASS_COUNT), torch.arange(absent, 20_000))
    assert compute_removal_f1(run.bdr, run.is_wrong) > 0.95


def test_state_takes_30_bytes_per_sample():
    def get_byte_count(sample_count):
        return sum(value.nbytes for value in fastbdr.Auto().create_state(sample_count).values())

    assert get_byte_count(2000) - get_byte_count(1000) == 30_000


@given(st.integers(1, 40), st.integers(1, 5), st.sampled_from([0, 1, 1e30]), st.integers(0, 99))
def test_any_small_problem_gets_scores_and_keeps_agreeing_labels(
    sample_count, class_count, scale, seed
):
    torch.manual_seed(seed)
    logits, labels = (
        scale * torch.randn(sample_count, class_count),
        torch.randint(class_count, (sample_count,)),
    )
    bdr = fastbdr.BDR(sample_count)
    for _ in range(3):
        bdr.cross_entropy(logits, labels, torch.arange(sample_count))
        bdr.step()
    assert bdr.scores.isfinite().all()
    assert bdr.keep[logits.argmax(1) == labels].all()


@pytest.mark.parametrize("remove", [True, False])
def test_flagged_is_complete_after_every_epoch(remove):
    run = FrozenRun()
    run.bdr = fastbdr.BDR(SAMPLE_COUNT, remove=remove)
    for _ in range(4):
        run.run_epochs(1)
        assert f1_score(run.is_wrong, run.bdr.flagged) > 0.9
    assert run.bdr.keep.all() != remove


def test_relabelled_sample_starts_afresh():
    run = FrozenRun()
    corrected = (~run.run_epochs(8)).nonzero()[:100, 0]
    run.labels[corrected] = run.true_labels[corrected]
    assert run.run_epochs(1)[corrected].all()
    assert not run.bdr.flagged[corrected].any()
    assert run.bdr.scores[corrected].max() < 0


def test_given_noise_rate_replaces_test_for_noise():
    run = FrozenRun(noise_rate=0)
    run.logits[:6] = run.logits[:6].roll(1, 1)
    run.bdr = fastbdr.BDR(SAMPLE_COUNT, policy=fastbdr.Auto(noise_rate=6 / SAMPLE_COUNT))
    assert (~run.run_epochs(8)).nonzero()[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("noise_rate", [-0.1, 20, "0.1", float("nan")])
def test_invalid_noise_rate_raises_value_error(noise_rate):
    with pytest.raises(ValueError, match="noise_rate must be a number from 0 to 1"):
        fastbdr.Auto(noise_rate=noise_rate)


def test_loss_floor_returns_runner_up_labels_when_model_grows_overconfident():
    run = FrozenRun(sample_count=6000, class_count=2)
    run.logits[:, 1] += 4 * torch.randn(6000)  # own errors, which limit the slack
    is_removed = ~run.run_epochs(6)
    keep = run.run_epochs(1, 10 * run.logits)
    assert is_removed.sum() > 600
    assert keep[is_removed].float().mean() > 0.9
    assert run.bdr.flagged[is_removed].float().mean() > 0.8
