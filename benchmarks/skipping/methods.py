"""The methods that shorten training, as hooks into the quality benchmark's loop."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastbdr
from benchmarks.quality.methods import BDRHooks
from benchmarks.quality.training import Hooks


class SkipLearnedHooks(BDRHooks):
    def select_indices(self, shuffled: Tensor) -> Tensor:
        """Return the samples of `bdr.indices()`, in the order that the other methods get."""
        is_drawn = torch.zeros_like(shuffled, dtype=torch.bool)
        is_drawn[self.bdr.indices()] = True
        return shuffled[is_drawn[shuffled]]


class InfoBatchHooks(Hooks):
    """Qin et al., arXiv 2303.04947, with its defaults.

    A random half of the samples below the mean loss is pruned, and the other half has weight 2. The
    last eighth of the epochs uses every sample.
    """

    def __init__(self, sample_count: int, epoch_count: int) -> None:
        self.losses, self.weights = torch.ones(sample_count), torch.ones(sample_count)
        self.remaining_pruned_epochs = round(0.875 * epoch_count)

    def select_indices(self, shuffled: Tensor) -> Tensor:
        is_prunable = (self.losses < self.losses.mean()) & (self.remaining_pruned_epochs > 0)
        self.remaining_pruned_epochs -= 1
        self.weights = 1.0 + is_prunable
        return shuffled[~is_prunable[shuffled] | (torch.rand(len(shuffled)) < 0.5)]

    def compute_loss(self, output: Tensor, target: Tensor, index: Tensor) -> Tensor:
        losses = F.cross_entropy(output, target, reduction="none")
        self.losses[index] = losses.detach()
        return (losses * self.weights[index]).mean()


def make_hooks(method: str, sample_count: int, epoch_count: int, seed: int) -> Hooks:
    if method == "Plain":
        return Hooks()
    if method == "InfoBatch":
        return InfoBatchHooks(sample_count, epoch_count)
    return SkipLearnedHooks(fastbdr.BDR(sample_count, seed=seed, skip_learned=True, remove=False))
