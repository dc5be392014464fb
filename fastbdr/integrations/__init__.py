"""Integrations with Lightning, the Hugging Face Trainer and TRL."""

import torch.distributed as dist

from fastbdr.training import BDR


def join_process_group(bdr: BDR, world_size: int) -> None:
    """Distribute `bdr` over the default process group, which a trainer initialises late."""
    if world_size > 1 and bdr.sampler.num_replicas == 1:
        assert dist.group.WORLD is not None
        bdr.distribute(dist.group.WORLD)


def get_metrics(bdr: BDR) -> dict[str, float]:
    """Return the latest round's counts for a trainer's loggers; empty before the first round."""
    if not bdr.history:
        return {}
    summary = bdr.history[-1]
    return {
        "bdr/recorded": summary.recorded,
        "bdr/flagged": summary.flagged,
        "bdr/removed": summary.removed,
        "bdr/removed_fraction": summary.removed / (summary.kept + summary.removed),
    }
