"""Loading the states that earlier releases stored."""

import pytest
import torch
from torch.utils.data import TensorDataset

import fastbdr
from tests import helpers
from tests.multiprocess import ROOT

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/format_1"
SETTINGS = {
    "auto": {},
    "losses_only": {},
    "classic": {"policy": fastbdr.Classic(every_batches=20, start=0.2)},
    "periodic": {"policy": fastbdr.Periodic(every_epochs=2)},
    "skip_learned": {"skip_learned": True, "ids": [f"row{i}" for i in range(240)]},
}


def load_fixture(name):
    fixture = torch.load(FIXTURE_DIRECTORY / f"bdr_{name}.pt", weights_only=True)
    return fixture, fastbdr.BDR(240, **SETTINGS[name])


@pytest.mark.parametrize("save_again", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_load_format_1(name, save_again):
    fixture, bdr = load_fixture(name)
    bdr.load_state_dict(fixture["state"])
    if save_again:
        state, bdr = helpers.round_trip_state(bdr.state_dict()), load_fixture(name)[1]
        bdr.load_state_dict(state)
    expected = fixture["expected"]
    assert torch.equal(bdr.keep, expected["keep"])
    assert torch.equal(bdr.scores, expected["scores"])
    assert torch.equal(bdr.indices(), expected["indices"])
    expected_weights = expected["keep"].float() if name == "skip_learned" else expected["weights"]
    assert torch.equal(bdr.weights(torch.arange(240)), expected_weights)
    assert (bdr.sampler.epoch, bdr.converged) == (expected["epoch"], expected["converged"])
    assert [summary.removed for summary in bdr.history] == expected["removed_counts"]
    assert [summary.mean for summary in bdr.history] == expected["mean_losses"]
    assert [summary.reason for summary in bdr.history] == expected["reasons"]


@pytest.mark.parametrize("name", ["auto", "classic", "periodic", "skip_learned"])
def test_training_continues_from_format_1(name):
    fixture, bdr = load_fixture(name)
    bdr.load_state_dict(fixture["state"])
    model, optimizer = helpers.make_model_and_optimizer()
    model.load_state_dict(fixture["model"])
    for _ in range(2):
        for index, (x, y) in helpers.SlicingLoader(bdr, TensorDataset(fixture["x"], fixture["y"])):
            helpers.run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
        bdr.step()
    assert [summary.number for summary in bdr.history] == [1, 2, 3, 4, 5, 6]
    is_flipped, was_removed = helpers.make_blobs(240)[1], ~fixture["expected"]["keep"]
    assert (~bdr.keep)[was_removed & is_flipped].float().mean() > 0.9
    if name == "skip_learned":
        assert bdr.keep[fixture["expected"]["protected"]].all()
        assert not bdr.keep[fixture["expected"]["excluded"]].any()


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        ("record", lambda table: table[:, :5]),
        ("record", lambda table: table[:3]),
        ("chances", lambda probabilities: probabilities[:5]),
        ("sampler", lambda sampler: sampler | {"position": -1}),
        ("history", lambda history: [{}]),
    ],
)
def test_damaged_format_1_raises_value_error(key, corrupt):
    fixture, bdr = load_fixture("skip_learned")
    with pytest.raises(ValueError, match="damaged"):
        bdr.load_state_dict(fixture["state"] | {key: corrupt(fixture["state"][key])})


@pytest.mark.parametrize("name", ["skip_learned", "classic", "periodic"])
def test_load_format_1_of_120_samples(name):
    settings = SETTINGS[name] | {"ids": range(120)}
    fixture = torch.load(ROOT / "tests/training/format_1.pt", weights_only=True)[name]
    bdr = fastbdr.BDR(120, **settings)
    bdr.load_state_dict(fixture["state"])
    actual = {"keep": bdr.keep, "scores": bdr.scores, "indices": bdr.indices()}
    torch.testing.assert_close(actual, fixture["expected"], rtol=0, atol=0)
