import pytest
import torch

from fastbdr import Plateau


def get_stopping_epoch(plateau, accuracies):
    return next((n for n, value in enumerate(accuracies, 1) if plateau.update(value)), None)


def test_stops_ten_epochs_after_last_gain():
    assert get_stopping_epoch(Plateau(), [0.9] * 20) == 11


def test_jump_counts_as_gain_until_window_is_full():
    assert get_stopping_epoch(Plateau(), [0.5] * 5 + [0.9] * 30) == 20


def test_gain_equal_to_min_gain_counts():
    rising = [(900 + epoch) / 1000 for epoch in range(50)]
    assert get_stopping_epoch(Plateau(window=1, patience=1), rising) is None


@pytest.mark.parametrize(("slope", "epoch"), [(0.0002, None), (0.00005, 11)])
def test_small_gains_accumulate(slope, epoch):
    assert get_stopping_epoch(Plateau(window=1), [0.9 + slope * n for n in range(50)]) == epoch


def test_constant_accuracy_is_no_gain_with_zero_min_gain():
    assert get_stopping_epoch(Plateau(min_gain=0, patience=3), [torch.tensor(0.7)] * 9) == 4


@pytest.mark.parametrize("accuracy", [97.5, -0.1, float("nan")])
def test_accuracy_must_be_a_fraction(accuracy):
    with pytest.raises(ValueError, match="accuracy must be a number from 0 to 1"):
        Plateau().update(accuracy)


@pytest.mark.parametrize(("name", "value"), [("window", 0), ("min_gain", 2), ("patience", 1.5)])
def test_invalid_setting_raises_value_error(name, value):
    with pytest.raises(ValueError, match=f"{name} .* got {value}"):
        Plateau(**{name: value})
