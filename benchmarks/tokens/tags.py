"""NoiseBench: named-entity tags with real errors, on frozen features of each word.

A case is a label set, optionally with a correctly labelled group that masking must not harm:
"+rare" keeps 5% of the MISC entities, and "+minority" turns 5% of the sentences into another
language by a rotation of their features.
"""

import torch
from torch import Tensor, nn

import fastbdr
from benchmarks.quality.datasets import load_array, load_entity_tags
from benchmarks.tokens.training import (
    IGNORE_INDEX,
    Metrics,
    compute_f1,
    measure_foreground,
    measure_issue_precision,
    train,
)

CASES = (
    *("clean", "expert", "crowd", "distant", "llm"),
    *("clean+rare", "crowd+rare", "clean+minority", "crowd+minority"),
)
METHODS = "plain", "fastbdr", "oracle", "cleanlab"
TRAIN_SENTENCE_COUNT = 3700
RARE_CLASS, GROUP_FRACTION = 4, 0.05


def load_train_lengths() -> Tensor:
    return load_array("noisebench.npz", "sentence_length")[:TRAIN_SENTENCE_COUNT].long()


def train_tagger(
    x: Tensor, labels: Tensor, seed: int, remove: bool
) -> tuple[nn.Module, fastbdr.BDR]:
    lengths = load_train_lengths()
    sentences = torch.arange(len(x)).split(lengths.tolist())
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 5))
    bdr = fastbdr.BDR(len(sentences), seed=seed, remove=remove)

    def compute_loss(index: Tensor) -> Tensor:
        rows = torch.cat([sentences[sentence] for sentence in index.tolist()])
        segment_ids = torch.repeat_interleave(lengths[index])
        return bdr.cross_entropy(model(x[rows]), labels[rows], index, segment_ids=segment_ids)

    train(model, bdr, compute_loss, epoch_count=10, batch_size=32, learning_rate=2e-3)
    return model.requires_grad_(False), bdr


def find_cleanlab_issues(x: Tensor, labels: Tensor, seed: int) -> Tensor:
    """Return cleanlab's mask of wrong tags, from 5-fold cross-validation."""
    from cleanlab.filter import find_label_issues

    probabilities = torch.empty(len(x), 5)
    for fold in torch.arange(len(x)).chunk(5):
        model, _ = train_tagger(x, labels.index_fill(0, fold, IGNORE_INDEX), seed, remove=False)
        probabilities[fold] = model(x[fold]).softmax(1)
    is_issue, is_labelled = torch.zeros(len(x), dtype=torch.bool), labels != IGNORE_INDEX
    arrays = labels[is_labelled].numpy(), probabilities[is_labelled].numpy()
    is_issue[is_labelled] = torch.from_numpy(find_label_issues(*arrays, n_jobs=1))
    return is_issue


def run_case(case: str, method: str, seed: int) -> Metrics:
    label_set, _, group = case.partition("+")
    data, lengths = load_entity_tags(), load_train_lengths()
    x, labels = data.x, load_array("noisebench.npz", f"{label_set}_label")[: len(data.y)].long()
    torch.manual_seed(seed)
    is_selected = (torch.rand(len(lengths)) < GROUP_FRACTION).repeat_interleave(lengths)
    rotation = nn.init.orthogonal_(torch.empty(x.shape[1], x.shape[1]))
    if group == "rare":
        is_rare = data.y == RARE_CLASS
        labels = labels.masked_fill(is_rare | (labels == RARE_CLASS), IGNORE_INDEX)
        labels = labels.masked_fill(is_rare & is_selected, RARE_CLASS)
    elif group == "minority":
        x, labels = x.where(~is_selected[:, None], x @ rotation), labels.where(~is_selected, data.y)

    is_wrong = labels != data.y
    if method == "oracle":
        labels = labels.masked_fill(is_wrong, IGNORE_INDEX)
    elif method == "cleanlab":
        labels = labels.masked_fill(find_cleanlab_issues(x, labels, seed), IGNORE_INDEX)
    model, bdr = train_tagger(x, labels, seed, remove=method == "fastbdr")
    metrics = measure_foreground(model(data.test_x), data.test_y)
    if group == "rare":
        metrics["F1 of the group"] = compute_f1(model(data.test_x), data.test_y, RARE_CLASS)
    elif group == "minority":
        metrics["F1 of the group"] = compute_f1(model(data.test_x @ rotation), data.test_y)
    if method == "fastbdr":
        metrics |= measure_issue_precision(bdr, is_wrong.split(lengths.tolist()))
    return metrics
