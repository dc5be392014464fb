"""The methods that fastbdr is measured against."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn

from benchmarks.quality.datasets import Dataset
from benchmarks.quality.training import Hooks, Task, predict_logits, train


@dataclass(frozen=True)
class RunResult:
    model: nn.Module
    keep: Tensor
    scores: Tensor | None = None  # higher is more suspect
    flagged: Tensor | None = None  # by default, the removed samples


def train_on_subset(keep: Tensor, task: Task, dataset: Dataset, seed: int) -> nn.Module:
    return train(task, dataset.x[keep], dataset.y[keep], dataset.class_count, seed)


def run_plain(task: Task, dataset: Dataset, seed: int) -> RunResult:
    model = train(task, dataset.x, dataset.y, dataset.class_count, seed)
    return RunResult(model, torch.ones(len(dataset.y), dtype=torch.bool))


def run_oracle(task: Task, dataset: Dataset, seed: int) -> RunResult:
    """Train on the correct labels alone."""
    keep = dataset.y.cpu() == task.load().y
    return RunResult(train_on_subset(keep, task, dataset, seed), keep)


class _MixtureHooks(Hooks):
    def __init__(self, sample_count: int, warmup_epochs: int) -> None:
        self.losses = torch.zeros(sample_count)
        self.keep = torch.ones(sample_count, dtype=torch.bool)
        self.warmup_epochs = warmup_epochs

    def compute_loss(self, logits: Tensor, target: Tensor, index: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, target, reduction="none")
        self.losses[index] = losses.detach()
        return (losses * self.keep[index]).mean()

    def end_epoch(self, model: nn.Module) -> None:
        self.warmup_epochs -= 1
        if self.warmup_epochs > 0:
            return
        low, high = self.losses.aminmax()
        scaled = ((self.losses - low) / (high - low)).double().numpy()[:, None]
        mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0)
        self.keep = torch.from_numpy(mixture.fit_predict(scaled) == mixture.means_.argmin())


def run_mixture(task: Task, dataset: Dataset, seed: int) -> RunResult:
    """Fit two Gaussians to the losses each epoch after the first fifth, as in DivideMix."""
    hooks = _MixtureHooks(len(dataset.y), warmup_epochs=task.epoch_count // 5)
    model = train(task, dataset.x, dataset.y, dataset.class_count, seed, hooks)
    return RunResult(model, hooks.keep, hooks.losses)


class _MarginSumHooks(Hooks):
    def __init__(self, sample_count: int) -> None:
        self.area = torch.zeros(sample_count)

    def compute_loss(self, logits: Tensor, target: Tensor, index: Tensor) -> Tensor:
        values, column = logits.detach(), target[:, None]
        others = values.scatter(1, column, -torch.inf)
        self.area[index] += values.gather(1, column)[:, 0] - others.amax(1)
        return super().compute_loss(logits, target, index)


def run_aum(task: Task, dataset: Dataset, seed: int) -> RunResult:
    """Area under the margin (AUM), then a retraining.

    Two runs stop where the rate starts to fall. Each moves other samples to an extra class,
    and removes what scores below the 99th percentile of those.
    """
    sample_count = len(dataset.y)
    # With the shuffles' seed, a run would begin with all of its threshold samples.
    order = torch.randperm(sample_count, generator=torch.Generator().manual_seed(2000 + seed))
    first, second = order[: sample_count // (dataset.class_count + 1) * 2].chunk(2)

    def compute_scores(threshold_samples: Tensor) -> Tensor:
        hooks, labels = (
            _MarginSumHooks(sample_count),
            dataset.y.index_fill(0, threshold_samples, dataset.class_count),
        )
        train(
            task,
            dataset.x,
            labels,
            dataset.class_count + 1,
            seed,
            hooks,
            epoch_count=task.epoch_count // 2,
        )
        return hooks.area[threshold_samples].quantile(0.99) - hooks.area

    scores = compute_scores(first)
    scores[first] = compute_scores(second)[first]
    keep = scores < 0
    # Smaller batches, so that the retraining takes as many steps as plain training.
    retraining = replace(task, batch_size=round(task.batch_size * float(keep.float().mean())))
    return RunResult(train_on_subset(keep, retraining, dataset, seed), keep, scores)


def run_cleanlab(task: Task, dataset: Dataset, seed: int) -> RunResult:
    """Apply cleanlab's defaults to out-of-sample probabilities from five folds, then retrain."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    labels = dataset.y.cpu().numpy()
    probabilities = torch.empty(len(labels), dataset.class_count)
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    for train_index, test_index in folds.split(labels, labels):
        model = train_on_subset(torch.from_numpy(train_index), task, dataset, seed)
        probabilities[test_index] = predict_logits(model, dataset.x[test_index]).softmax(1)
    keep = ~torch.from_numpy(find_label_issues(labels, probabilities.numpy(), n_jobs=1))
    quality = torch.from_numpy(get_label_quality_scores(labels, probabilities.numpy()))
    return RunResult(train_on_subset(keep, task, dataset, seed), keep, -quality)
