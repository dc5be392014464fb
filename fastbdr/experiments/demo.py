"""`fastbdr demo`: wrong labels in the packaged Letter Recognition data, with and without BDR."""

import torch

from fastbdr.experiments.datasets import Split, load_letters
from fastbdr.experiments.models import make_mlp
from fastbdr.experiments.training import train_epochs
from fastbdr.training import BDR

_NOISE_RATE = 0.2


def run_demo(epoch_count: int, seed: int) -> None:
    """Flip 20% of the labels, train with and without BDR, and print both accuracies."""
    clean = load_letters()
    noisy = clean.with_flipped_labels(_NOISE_RATE, seed)
    flipped = noisy.train_labels != clean.train_labels
    print(f"Letter Recognition: {int(flipped.sum()):,} of {len(flipped):,} labels flipped.\n")

    bdr = BDR(len(flipped), seed=seed)
    plain_accuracy = _train_model("without BDR", noisy, epoch_count, seed, None)
    bdr_accuracy = _train_model("with BDR", noisy, epoch_count, seed, bdr)

    removed = ~bdr.keep
    true_positives = int((removed & flipped).sum())
    print(f"\nTest accuracy: {plain_accuracy:.1%} without BDR, {bdr_accuracy:.1%} with.")
    print(
        f"BDR found {true_positives:,} of the {int(flipped.sum()):,} flipped labels, "
        f"and removed {int(removed.sum()) - true_positives:,} other samples."
    )


def _train_model(title: str, data: Split, epoch_count: int, seed: int, bdr: BDR | None) -> float:
    torch.manual_seed(seed)
    model = make_mlp(data.train_inputs.shape[1], 256, 128, data.class_count)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda epoch: min(1, 2 - 2 * epoch / epoch_count)
    )
    for result in train_epochs(
        model,
        optimizer,
        data,
        epoch_count=epoch_count,
        batch_size=128,
        seed=seed,
        bdr=bdr,
        scheduler=scheduler,
    ):
        if result.epoch % 10 == 0 or result.epoch == epoch_count:
            removed = f"  removed {bdr.history[-1].removed:,}" if bdr else ""
            print(
                f"{title:12} epoch {result.epoch:3}  accuracy {result.accuracy:.1%}{removed}",
                flush=True,
            )
    return result.accuracy
