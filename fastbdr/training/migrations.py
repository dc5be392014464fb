"""Conversion of the states of earlier releases to the schema in checkpoint.py."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastbdr.policies import State
from fastbdr.training.sample_store import EVER_RECORDED, RECORDED, UNSENT

# The flags for each of format 1's four visit states.
_FLAGS_BY_VISIT = (0, EVER_RECORDED, EVER_RECORDED | RECORDED, EVER_RECORDED | RECORDED | UNSENT)


def migrate_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents for a state of fastbdr 0.1.0, whose tensors are on the CPU."""
    loss, margin, top2_gap = old["record"][1:4].view(torch.float32)
    given_label, top_other_class, visit = old["record"][4:]
    keep_mask, sampler = old["decision"]["keep"], old["sampler"]
    migrate_policy_state = _POLICY_MIGRATIONS.get(old["policy"], lambda state, _: dict(state))
    importance_sampler = None
    if old["chances"] is not None:
        # The stored epoch is completed without the inverse-probability weights of format 1.
        importance_sampler = {"learned_mask": old["chances"] < 1}
    return {
        "sample_count": old["size"],
        "ids_digest": old["ids"],
        "rank": old["rank"],
        "world_size": old["ranks"],
        "step_seconds": old["seconds"],
        "store": {
            "row_stats": {
                "loss": loss,
                "margin": margin,
                "top2_gap": top2_gap,
                "given_label": given_label,
                "top_other_class": top_other_class,
            },
            "flags": torch.tensor(_FLAGS_BY_VISIT, dtype=torch.uint8, device="cpu")[visit],
            "keep_mask": keep_mask,
            "batch_count": old["recorded"],
            "positions": None,
            "max_batch_size": int(old["largest_batch"]),
        },
        "overrides": {"values": old["verdicts"], "max_removed_count": old["size"]},
        "policy": {
            "name": old["policy"],
            "state": migrate_policy_state(old["decision"], ~keep_mask & (old["verdicts"] >= 0)),
            "batch_count": old["batches"],
            "positions": None,
            "batch_count_at_update": old["decided_at"],
        },
        "importance_sampler": importance_sampler,
        "sampler": {
            "seed": sampler["seed"],
            "epoch": sampler["epoch"],
            "epoch_mask": sampler["pool"],
            "base_indices": sampler["drawn"],
            "completed": torch.empty(0, dtype=torch.int64, device="cpu"),
            "offset": sampler["position"],
        },
        "history": [_migrate_summary(summary) for summary in old["history"]],
    }


def _migrate_summary(old: Mapping[str, Any]) -> dict[str, Any]:
    new_names = {"seen": "recorded", "kinds": "histogram_by_status"}
    summary = {new_names.get(name, name): value for name, value in old.items()}
    return summary | {"removed_by_policy": old["flagged"]}


def _migrate_auto_state(old: State, flagged_mask: Tensor) -> State:
    """The removed samples stay flagged, and without a loss floor, which format 1 did not have."""
    status = min(int(old["reading"]), 4)  # 4 and 5 were the two outcomes without logits
    is_noisy = status == 3
    noise_rate = float(flagged_mask.double().mean()) * is_noisy
    scalars = {
        "status": status,
        "row_count": float(old["visits"]),
        "removal_fraction": is_noisy,
        "noise_rate": noise_rate,
        "min_noise_rate": 0,
        "loss_slack": torch.inf if is_noisy else 0,
        "anchor_disagreement_rate": float(old["rate"]),
        "outlier_count": 0,
        "was_audited": 0,
        "balancing_exponent": 0,
        "passed_last_test": is_noisy,
        "had_structural_zeros": 0,
    }
    return {
        "margin_ema": old["margin"],
        "top2_gap_ema": old["confidence"],
        "score_ema": old["suspicion"],
        "score_mean": old["score"],
        "reference_loss": torch.full_like(old["score"], torch.nan),
        "confidence": torch.full_like(old["score"], torch.nan),
        "given_label": torch.full_like(flagged_mask, -1, dtype=torch.int32),
        "was_contradicted": flagged_mask,
        "is_removable": flagged_mask.clone(),
    } | {name: torch.tensor(float(value), dtype=torch.float64) for name, value in scalars.items()}


def _migrate_classic_state(old: State, flagged_mask: Tensor) -> State:
    return {
        "flagged_mask": flagged_mask,
        "all_recorded": old["all_visited"],
        "started": old["started"],
        "converged": old["converged"],
    }


def _migrate_periodic_state(old: State, flagged_mask: Tensor) -> State:
    return {"flagged_mask": flagged_mask, "epoch": old["epoch"]}


# Each takes the old state, and the mask of the samples that the policy had removed.
_POLICY_MIGRATIONS: dict[str, Callable[[State, Tensor], State]] = {
    "Auto": _migrate_auto_state,
    "Classic": _migrate_classic_state,
    "Periodic": _migrate_periodic_state,
}
