import pytest
import torch

import fastbdr
from fastbdr import BDR, Classic, Periodic

SIZE = 1000


def losses_with_tail(count):
    """The variance of their errors is about 0.9 × share × (1 − share)."""
    return torch.cat([torch.linspace(3, 6, count), torch.linspace(0, 0.05, SIZE - count)])


def feed(bdr, losses, batch_size=SIZE):
    for index in torch.arange(len(losses)).split(batch_size):
        bdr.record(losses[index], index)


def epoch(bdr, losses):
    feed(bdr, losses)
    bdr.step()


class TestClassic:
    def test_runs_the_rule_between_steps(self):
        bdr, losses = BDR(SIZE, policy=Classic(every_batches=10)), losses_with_tail(80)
        feed(bdr, losses, batch_size=100)
        assert not bdr.keep.all()
        assert bdr.keep.equal(fastbdr.filter(losses))

    @pytest.mark.parametrize(
        "losses",
        [losses_with_tail(300), torch.linspace(2.2, 2.4, SIZE), losses_with_tail(80)[:900]],
        ids=["high variance", "untrained", "some not yet seen"],
    )
    def test_waits(self, losses):
        bdr = BDR(SIZE, policy=Classic(every_batches=1))
        epoch(bdr, losses)
        assert bdr.keep.all()
        assert not bdr.converged
        assert "waiting" in bdr.history[-1].reason

    def test_stops_for_good_at_a_low_variance(self):
        bdr = BDR(SIZE, policy=Classic(every_batches=1))
        for _ in range(10):
            epoch(bdr, losses_with_tail(80))
        assert bdr.converged
        keep = bdr.keep
        assert 65 < (~keep).sum() < 80
        epoch(bdr, losses_with_tail(80).flip(0))
        assert bdr.keep.equal(keep)
        assert bdr.indices().sort().values.equal(keep.nonzero()[:, 0])

    def test_a_nan_loss_removes_nothing(self):
        bdr, losses = BDR(SIZE, policy=Classic(every_batches=1)), losses_with_tail(80)
        losses[-5:] = torch.nan
        epoch(bdr, losses)
        assert bdr.keep[-5:].all()
        assert bdr.keep[:-5].equal(fastbdr.filter(losses[:-5]))


class TestPeriodic:
    def test_runs_the_rule_on_the_kept_samples_at_every_third_step(self):
        bdr, losses = BDR(SIZE, policy=Periodic(every_epochs=3)), torch.rand(SIZE)
        first = fastbdr.filter(losses)
        second = first & fastbdr.filter(losses, mask=first)
        everything = torch.ones_like(first)
        for expected in (everything, everything, first, first, first, second):
            epoch(bdr, losses)
            assert bdr.keep.equal(expected)
            assert bdr.flagged.equal(~expected)
        assert len(bdr.indices()) == second.sum() < first.sum()

    def test_adaptive_divides_alpha_by_the_epoch(self):
        bdr = BDR(SIZE, policy=Periodic(alpha=1, every_epochs=4, adaptive=True))
        losses = torch.rand(SIZE)
        for _ in range(4):
            epoch(bdr, losses)
        assert bdr.keep.equal(fastbdr.filter(losses, alpha=0.25))

    def test_a_nan_loss_removes_nothing(self):
        bdr, losses = BDR(SIZE, policy=Periodic(every_epochs=1)), torch.rand(SIZE)
        losses[:5] = torch.nan
        epoch(bdr, losses)
        assert bdr.keep[:5].all()
        assert bdr.keep[5:].equal(fastbdr.filter(losses[5:]))


@pytest.mark.parametrize(
    ("policy", "name", "value"),
    [
        (Classic, "alpha", 1.5),
        (Classic, "every_batches", 0),
        (Classic, "start", "high"),
        (Classic, "stop", 0.5),
        (Periodic, "alpha", -1),
        (Periodic, "every_epochs", 2.5),
    ],
)
def test_a_bad_setting_is_named(policy, name, value):
    with pytest.raises(ValueError, match=f"{name} .*{value}"):
        policy(**{name: value})
