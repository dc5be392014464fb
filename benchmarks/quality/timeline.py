"""Print, after each epoch of one case, the F1 of `bdr.flagged` beside that of a separate audit."""

import argparse

import pandas as pd
import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

import fastbdr
from benchmarks.quality.cases import CASES
from benchmarks.quality.datasets import Dataset
from benchmarks.quality.methods import BDRHooks
from benchmarks.quality.training import predict_logits, train


class TimelineHooks(BDRHooks):
    def __init__(self, dataset: Dataset, is_wrong: Tensor) -> None:
        super().__init__(fastbdr.BDR(len(is_wrong)))
        self.dataset, self.is_wrong = dataset, is_wrong
        self.rows: list[dict[str, float]] = []

    def end_epoch(self, model: nn.Module) -> None:
        super().end_epoch(model)
        audit, labels = fastbdr.BDR(len(self.is_wrong)), self.dataset.y.cpu()
        audit.observe(
            predict_logits(model.eval(), self.dataset.x), labels, torch.arange(len(labels))
        )
        audit.step()
        model.train()
        self.rows.append(
            {
                "epoch": len(self.rows) + 1,
                "flagged %": 100 * float(self.bdr.flagged.double().mean()),
                "removed %": 100 * float((~self.bdr.keep).double().mean()),
                "F1": f1_score(self.is_wrong, self.bdr.flagged, zero_division=0),
                "audit F1": f1_score(self.is_wrong, audit.flagged, zero_division=0),
            }
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality.timeline", description=__doc__)
    parser.add_argument("case", choices=CASES, metavar="CASE", help="such as 'Banking77, 20%%'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    case = CASES[options.case]
    dataset, is_wrong = case.load(options.seed)
    dataset = dataset.to(options.device)
    hooks = TimelineHooks(dataset, is_wrong)
    train(case.task, dataset.x, dataset.y, dataset.class_count, options.seed, hooks)
    print(pd.DataFrame(hooks.rows).to_markdown(index=False, floatfmt=".3g"))


if __name__ == "__main__":
    main()
