"""Every method of the benchmark, and the metrics of one run."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from torch import Tensor, nn

import fastbdr
from benchmarks.quality import baselines
from benchmarks.quality.baselines import RunResult
from benchmarks.quality.cases import Case
from benchmarks.quality.datasets import Dataset
from benchmarks.quality.training import Hooks, Task, predict, predict_logits, train
from fastbdr.policies import Policy

Metrics = dict[str, float | str]


class BDRHooks(Hooks):
    def __init__(self, bdr: fastbdr.BDR) -> None:
        self.bdr = bdr

    def select_indices(self, shuffled: Tensor) -> Tensor:
        """Return the samples of `bdr.indices()`, in the order that the other methods get."""
        return shuffled[self.bdr.keep[shuffled]] if self.bdr.epochs_shrink else shuffled

    def compute_loss(self, output: Tensor, target: Tensor, index: Tensor) -> Tensor:
        if output.shape[1] > 1:
            return self.bdr.cross_entropy(output, target, index)
        if target.is_floating_point():
            return self.bdr.record(F.mse_loss(output[:, 0], target, reduction="none"), index)
        return self.bdr.binary_cross_entropy_with_logits(output[:, 0], target.float(), index)

    def end_epoch(self, model: nn.Module) -> None:
        self.bdr.step()


def run_policy(policy: Policy, task: Task, dataset: Dataset, seed: int) -> RunResult:
    bdr = fastbdr.BDR(len(dataset.y), policy=policy, seed=seed)
    model = train(task, dataset.x, dataset.y, dataset.class_count, seed, BDRHooks(bdr))
    return RunResult(model, bdr.keep, bdr.scores, bdr.flagged)


def run_periodic(task: Task, dataset: Dataset, seed: int) -> RunResult:
    """Apply the threshold rule after each fifth of the run."""
    return run_policy(fastbdr.Periodic(every_epochs=task.epoch_count // 5), task, dataset, seed)


METHODS: dict[str, Callable[[Task, Dataset, int], RunResult]] = {
    "Plain": baselines.run_plain,
    "Oracle": baselines.run_oracle,
    "Classic": partial(run_policy, fastbdr.Classic()),
    "Periodic": run_periodic,
    "Mixture": baselines.run_mixture,
    "AUM": baselines.run_aum,
    "cleanlab": baselines.run_cleanlab,
    "Auto": partial(run_policy, fastbdr.Auto()),
}


def get_methods(case: Case) -> list[str]:
    """Return the methods that run on `case`: all on the grid, and the main ones elsewhere."""
    if case.group == "Grid":
        return list(METHODS)
    return ["Plain", "Oracle", "cleanlab", "Auto"] if case.is_noisy else ["Plain", "Auto"]


def evaluate_model(model: nn.Module, dataset: Dataset) -> Metrics:
    """Return the test metrics. A regression's R² takes the place of the accuracy."""
    y = dataset.test_y.cpu()
    if dataset.is_regression:
        return {"accuracy": r2_score(y, predict(model, dataset.test_x)[:, 0])}
    logits = predict_logits(model, dataset.test_x)
    is_correct = (logits.argmax(1) == y).double()
    recalls = (y.bincount(is_correct) / y.bincount())[y.unique()]
    return {
        "accuracy": float(is_correct.mean()),
        "log_loss": float(F.cross_entropy(logits, y)),
        "recalls": " ".join(f"{recall:.3f}" for recall in recalls.tolist()),
    }


def measure_run(case: Case, method: str, seed: int, device: str = "cpu") -> Metrics:
    dataset, is_wrong = case.load(seed)
    dataset = dataset.to(device)
    result = METHODS[method](case.task, dataset, seed)
    flagged = ~result.keep if result.flagged is None else result.flagged
    metrics = evaluate_model(result.model, dataset)
    metrics["removed"] = float((~result.keep).double().mean())
    metrics["flagged"] = float(flagged.double().mean())
    if is_wrong.any():
        metrics["f1"] = f1_score(is_wrong, flagged)
        if result.scores is not None:
            metrics["auroc"] = roc_auc_score(is_wrong, result.scores)
    return metrics
