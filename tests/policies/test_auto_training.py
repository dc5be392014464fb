"""Auto on classifiers in training."""

import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.preprocessing import scale
from torch.utils.data import DataLoader, TensorDataset

import fastbdr
from fastbdr.experiments.models import make_mlp
from tests.helpers import run_optimizer_step
from tests.policies.helpers import (
    compute_balanced_accuracy,
    compute_removal_f1,
    flip_labels,
    get_max_removed_fraction,
    load_letter_tensors,
    train_classifier,
    train_with_bdr,
)


def load_tumours():
    x, y = load_breast_cancer(return_X_y=True)
    return torch.tensor(scale(x)).float(), torch.tensor(y)


def load_digit_tensors(size=None):
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x[:size] / 8 - 1).float(), torch.tensor(y[:size])


def make_1000_classes():
    y = torch.arange(12_000) % 1000
    return torch.randn(1000, 32)[y] + 0.6 * torch.randn(len(y), 32), y


def make_gaussian_classes(class_count, spread):
    """Gaussian classes of unit width, around centres that have this standard deviation."""
    y = torch.arange(4000) % class_count
    return spread * torch.randn(class_count, 10)[y] + torch.randn(len(y), 10), y


def add_jitter(x):
    return (x + 0.3 * torch.randn_like(x)) * (torch.rand_like(x) > 0.1)


# The data, the settings of the run, and the F1 that it has to reach with a fifth of it mislabelled.
CONFIGURATIONS = {
    "letters": (lambda: load_letter_tensors()[:2], {}, 0.9),
    "five epochs": (lambda: load_letter_tensors()[:2], {"epoch_count": 5}, 0.85),
    "200 epochs": (
        lambda: load_digit_tensors(500),
        {"epoch_count": 200, "learning_rate": 3e-3},
        0.88,
    ),
    "underfitted": (
        lambda: load_letter_tensors()[:2],
        {"hidden_widths": (), "learning_rate": 1e-2},
        0.78,
    ),
    "two classes": (
        load_tumours,
        {"epoch_count": 20, "batch_size": 32, "learning_rate": 1e-3},
        0.85,
    ),
    "1,000 classes": (
        make_1000_classes,
        {"hidden_widths": (), "epoch_count": 8, "learning_rate": 1e-2},
        0.9,
    ),
    "200 samples": (
        lambda: load_digit_tensors(200),
        {"epoch_count": 30, "batch_size": 32, "learning_rate": 3e-3},
        0.8,
    ),
    "augmentation": (load_digit_tensors, {"augment": add_jitter, "epoch_count": 20}, 0.9),
    "smoothing": (
        load_digit_tensors,
        {"loss_options": {"label_smoothing": 0.2}, "epoch_count": 20},
        0.9,
    ),
    "class weights": (
        load_digit_tensors,
        {"loss_options": {"weight": torch.logspace(0, 1, 10)}, "epoch_count": 20},
        0.9,
    ),
    "skip_learned": (lambda: load_letter_tensors()[:2], {"skip_learned": True}, 0.88),
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_auto_keeps_clean_samples(name):
    load, settings, _ = CONFIGURATIONS[name]
    bdr, _ = train_classifier(*load(), **settings)
    assert bdr.keep.all()
    assert get_max_removed_fraction(bdr) <= 0.01


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_auto_removes_noisy_labels(name):
    load, settings, min_f1 = CONFIGURATIONS[name]
    x, y = load()
    labels, is_wrong = flip_labels(y, 0.2)
    bdr, _ = train_classifier(x, labels, **settings)
    assert compute_removal_f1(bdr, is_wrong) > min_f1


def test_auto_removes_pair_noise_and_raises_accuracy():
    x, y, *test = load_letter_tensors()
    labels, is_wrong = flip_labels(y, 0.3, to_next=True)
    bdr, model = train_classifier(x, labels)
    _, plain = train_classifier(x, labels, remove=False)
    assert compute_removal_f1(bdr, is_wrong) > 0.9
    assert compute_balanced_accuracy(model, *test) > compute_balanced_accuracy(plain, *test) + 0.04


@pytest.mark.parametrize("distance", [0.5, 1, 2])
def test_auto_keeps_two_overlapping_classes(distance):
    y = torch.arange(5000) % 2
    x = torch.randn(len(y), 10)
    x[:, 0] += distance * (y - 0.5)
    assert (
        get_max_removed_fraction(train_classifier(x, y, epoch_count=15, learning_rate=2e-3)[0]) == 0
    )


@pytest.mark.parametrize("spread", [0.2, 0.35, 0.5])
@pytest.mark.parametrize("class_count", [5, 10, 20])
def test_auto_keeps_many_overlapping_classes(class_count, spread):
    bdr, _ = train_classifier(
        *make_gaussian_classes(class_count, spread), hidden_widths=(32,), learning_rate=3e-3
    )
    assert get_max_removed_fraction(bdr) == 0


@pytest.mark.parametrize("class_count", [5, 10, 20])
def test_auto_removes_noise_under_moderate_overlap(class_count):
    x, y = make_gaussian_classes(class_count, 0.9)
    labels, is_wrong = flip_labels(y, 0.3)
    bdr, _ = train_classifier(x, labels, hidden_widths=(32,), learning_rate=3e-3)
    assert compute_removal_f1(bdr, is_wrong) > 0.75


@pytest.mark.parametrize("distance", [1, 2, 3])
def test_auto_keeps_rare_class_under_binary_loss(distance):
    y = (torch.rand(4000) < 0.1).long()
    x = torch.randn(len(y), 10)
    x[:, 0] += distance * y
    model = make_mlp(10, 32, 1)

    def loss(bdr, index):
        return bdr.binary_cross_entropy_with_logits(model(x[index])[:, 0], y[index].float(), index)

    assert get_max_removed_fraction(train_with_bdr(model, len(y), loss, epoch_count=8)) == 0


@pytest.mark.parametrize("balanced", [False, True])
def test_auto_keeps_long_tail(balanced):
    x, y, *test = load_letter_tensors()
    chosen = torch.rand(len(y)) < 100 ** (-y / 25)
    x, y = x[chosen], y[chosen]
    settings = {
        "epoch_count": 25,
        "loss_options": {"weight": 1 / y.bincount() if balanced else None},
    }
    bdr, model = train_classifier(x, y, **settings)
    _, plain = train_classifier(x, y, remove=False, **settings)
    assert (y.bincount((~bdr.keep).float()) / y.bincount()).max() <= 0.01
    assert (
        compute_balanced_accuracy(model, *test) >= compute_balanced_accuracy(plain, *test) - 0.002
    )


@pytest.mark.parametrize("noise_rate", [0, 0.2])
@pytest.mark.parametrize("batches_per_step", [10, 50], ids=["frequent steps", "one per epoch"])
def test_auto_with_random_draws(noise_rate, batches_per_step):
    x, y = (column[:6400] for column in load_letter_tensors()[:2])
    labels, is_wrong = flip_labels(y, noise_rate)
    bdr = fastbdr.BDR(TensorDataset(x, labels))
    draws = torch.randint(len(y), (500, 128)).tolist()
    model = make_mlp(16, 96, 26)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    for batch, (index, (x, y)) in enumerate(DataLoader(bdr.dataset, batch_sampler=draws), 1):
        run_optimizer_step(optimizer, bdr.cross_entropy(model(x), y, index))
        if batch % batches_per_step == 0:
            bdr.step()
    assert (
        compute_removal_f1(bdr, is_wrong) > 0.8
        if noise_rate
        else get_max_removed_fraction(bdr) <= 0.01
    )


@pytest.mark.parametrize("noise_rate", [0, 0.2])
def test_observe_audits_trained_model(noise_rate):
    x, y, *_ = load_letter_tensors()
    labels, is_wrong = flip_labels(y, noise_rate)
    _, model = train_classifier(x, labels, remove=False)
    audit = fastbdr.BDR(len(y))
    audit.observe(model(x), labels, torch.arange(len(y)))
    audit.step()
    assert compute_removal_f1(audit, is_wrong) > 0.9 if noise_rate else audit.keep.all()


def test_scores_and_flags_outlast_memorization():
    x, y = load_digit_tensors(600)
    labels, is_wrong = flip_labels(y, 0.2)
    bdr, model = train_classifier(x, labels, epoch_count=150, batch_size=64, remove=False)
    assert (model(x).argmax(1) == labels)[is_wrong].float().mean() > 0.9
    top_indices = [suspect.index for suspect in bdr.suspects(int(is_wrong.sum()))]
    assert is_wrong[top_indices].float().mean() > 0.8
    assert bdr.flagged[is_wrong].float().mean() > 0.5
