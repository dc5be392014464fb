"""Auto on losses that come without logits: one real task of each kind."""

import re
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torchvision.ops import sigmoid_focal_loss

import fastbdr
from fastbdr.experiments.models import make_mlp
from tests.policies.helpers import (
    compute_removal_f1,
    flip_labels,
    get_max_removed_fraction,
    load_letter_tensors,
    train_with_bdr,
)


def swap_targets(targets, noise_rate):
    """Give some samples another's targets; return the targets and a mask of the changed."""
    donors = torch.randperm(len(targets))
    donors = donors.where(torch.rand(len(targets)) < noise_rate, torch.arange(len(targets)))
    return targets[donors], (targets[donors] != targets).flatten(1).any(1)


def fit_mlp(x, outputs, losses, policy, epoch_count=8, hidden_widths=(96,)):
    torch.manual_seed(0)
    model = make_mlp(x.shape[1], *hidden_widths, outputs)
    return train_with_bdr(
        model,
        len(x),
        lambda bdr, i: bdr.record(losses(model(x[i]), i), i),
        epoch_count,
        policy=policy,
    )


def train_regression(noise_rate, policy=None):
    """A letter's width from its other measures, with some widths far off."""
    x = load_letter_tensors()[0]
    width, others = x[:, 2], torch.cat([x[:, :2], x[:, 3:]], 1)
    is_wrong = torch.rand(len(x)) < noise_rate
    target = width + is_wrong * torch.randn(len(x)).sign() * (2 + 2 * torch.rand(len(x)))
    return fit_mlp(others, 1, lambda y, i: (y[:, 0] - target[i]) ** 2, policy), is_wrong


def train_multilabel(noise_rate, policy=None):
    """Which of sixteen words a letter is in."""
    text = "the quick brown fox jumps over lazy dogs while five boxing wizards pack my liquor jugs"
    words = text.split()
    table = torch.tensor([[chr(97 + letter) in word for word in words] for letter in range(26)])
    x, y, *_ = load_letter_tensors()
    target, is_wrong = swap_targets(table[y].float(), noise_rate)
    loss = nn.BCEWithLogitsLoss(reduction="none")
    return fit_mlp(
        x, len(words), lambda logits, i: loss(logits, target[i]), policy, 12, (128, 96)
    ), is_wrong


def train_multiclass(noise_rate, policy=None):
    x, y, *_ = load_letter_tensors()
    labels, is_wrong = flip_labels(y, noise_rate)
    return fit_mlp(
        x, 26, lambda logits, i: F.cross_entropy(logits, labels[i], reduction="none"), policy
    ), is_wrong


def load_manual_lines():
    """Lines of Python's reference manual, as padded letter codes and a mask."""
    lines = (" ".join(re.findall("[a-z]+", line)) for line in "".join(topics.values()).split("\n"))
    codes = [torch.tensor([*line[:64].encode()]) % 32 for line in dict.fromkeys(lines) if line[19:]]
    text = nn.utils.rnn.pad_sequence(codes[:2500], batch_first=True, padding_value=-1)
    return text.clamp(min=0), text >= 0


def train_language_model(noise_rate, policy=None):
    """Each letter from the three before it, with some lines' letters shuffled."""
    text, mask = load_manual_lines()
    is_wrong = torch.rand(len(text)) < noise_rate
    text[is_wrong] = text.gather(1, torch.rand(text.shape).where(mask, 2).argsort())[is_wrong]
    contexts = F.pad(text, (3, -1)).unfold(1, 3, 1)
    model = nn.Sequential(nn.Embedding(27, 8), nn.Flatten(2), make_mlp(24, 64, 27))

    def loss(bdr, i):
        losses = F.cross_entropy(
            model(contexts[i]).flatten(0, 1), text[i].flatten(), reduction="none"
        )
        return bdr.record(losses.view(len(i), -1), i, mask[i])

    return train_with_bdr(
        model, len(text), loss, epoch_count=6, batch_size=32, policy=policy
    ), is_wrong


TASKS = pytest.mark.parametrize(
    "task", [train_regression, train_multilabel, train_multiclass, train_language_model]
)


@TASKS
def test_losses_are_scored_but_not_removed_by_default(task):
    bdr, is_wrong = task(0.15)
    assert get_max_removed_fraction(bdr) == 0
    assert not bdr.flagged.any()
    assert roc_auc_score(is_wrong, bdr.scores) > 0.95
    assert "without logits" in bdr.history[-1].reason


@TASKS
def test_given_noise_rate_removes_wrong_targets(task):
    bdr, is_wrong = task(0.15, fastbdr.Auto(noise_rate=0.15))
    assert compute_removal_f1(bdr, is_wrong) > 0.85
    assert "noise_rate=0.15" in bdr.history[-1].reason
    assert bdr.suspects(1)[0].label is None


@pytest.mark.parametrize("noise_rate", [0.02, 0.1])
def test_overlapping_rare_class_is_kept_under_focal_loss(noise_rate):
    y = (torch.rand(4000) < noise_rate).float()
    x, model = torch.randn(4000, 8) + 0.5 * y[:, None], make_mlp(8, 32, 1)

    def compute_loss(bdr, index):
        logits, target = model(x[index])[:, 0], y[index]
        return bdr.record(sigmoid_focal_loss(logits, target), index, logits=logits, target=target)

    assert get_max_removed_fraction(train_with_bdr(model, len(x), compute_loss, epoch_count=8)) == 0


def test_losses_can_be_recorded_after_their_backward_pass():
    bdr, logits = fastbdr.BDR(4), torch.randn(4, requires_grad=True)
    losses = F.binary_cross_entropy_with_logits(logits, torch.ones(4), reduction="none")
    losses.sum().backward()
    bdr.record(losses, torch.arange(4))
    bdr.step()
    assert bdr.history[0].recorded == 4


def test_loss_scale_changes_no_decision():
    losses, masks = torch.rand(6, 1000) ** 4, []
    for scale in (1, 1024):
        bdr = fastbdr.BDR(1000, policy=fastbdr.Auto(noise_rate=0.15))
        for epoch_losses in losses:
            bdr.record(scale * epoch_losses, torch.arange(1000))
            bdr.step()
        masks.append(bdr.keep)
    assert (~masks[0]).sum() > 100
    assert masks[0].equal(masks[1])


def test_score_does_not_grow_with_sequence_length():
    bdr, _ = train_language_model(0)
    lengths = load_manual_lines()[1].sum(1).float()
    assert torch.corrcoef(torch.stack([lengths, bdr.scores]))[0, 1] < 0.05
