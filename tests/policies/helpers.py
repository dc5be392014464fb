"""Real training runs, small enough for a test."""

from functools import cache

import torch
import torch.nn.functional as F

import fastbdr
from fastbdr.experiments.datasets import load_letters
from fastbdr.experiments.models import make_mlp
from tests.helpers import run_optimizer_step


@cache
def load_letter_tensors():
    split = load_letters()
    return split.train_inputs, split.train_labels, split.test_inputs, split.test_labels


def flip_labels(labels, noise_rate, to_next=False):
    """Return the labels with a fraction `noise_rate` changed, and a mask of those."""
    class_count, is_wrong = int(labels.max()) + 1, torch.rand(len(labels)) < noise_rate
    shift = 1 if to_next else torch.randint(1, class_count, labels.shape)
    return (labels + is_wrong * shift) % class_count, is_wrong


def train_with_bdr(
    model, sample_count, compute_loss, epoch_count, batch_size=128, learning_rate=5e-3, **options
):
    """`compute_loss(bdr, index)` gives a batch's loss."""
    bdr = fastbdr.BDR(sample_count, seed=0, **options)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for _ in range(epoch_count):
        for index in bdr.indices().split(batch_size):
            run_optimizer_step(optimizer, compute_loss(bdr, index))
        bdr.step()
    return bdr


def train_classifier(
    x, y, epoch_count=10, augment=torch.clone, loss_options=None, hidden_widths=(96,), **options
):
    """Return the BDR and the model after a run. Every run starts from the same weights."""
    torch.manual_seed(0)
    model = make_mlp(x.shape[1], *hidden_widths, int(y.max()) + 1)

    def compute_loss(bdr, index):
        return bdr.cross_entropy(model(augment(x[index])), y[index], index, **loss_options or {})

    return train_with_bdr(model, len(y), compute_loss, epoch_count, **options), model


def compute_balanced_accuracy(model, x, y):
    correct = (model(x).argmax(1) == y).float()
    return float((y.bincount(correct) / y.bincount()).mean())


def compute_removal_f1(bdr, is_wrong):
    removed = ~bdr.keep
    return float(2 * (removed & is_wrong).sum() / (removed.sum() + is_wrong.sum()))


def get_max_removed_fraction(bdr):
    """Return the largest fraction of the samples that was removed at any step."""
    return max(entry.removed for entry in bdr.history) / len(bdr.keep)


def make_logits(true_labels, class_count):
    """Return an accurate model's logits for samples with these classes."""
    return 7 * F.one_hot(true_labels, class_count) + torch.randn(len(true_labels), class_count)
