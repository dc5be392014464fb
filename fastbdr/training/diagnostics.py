"""Warnings for training loops that run without an error, but do not train on what BDR planned."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from fastbdr._warnings import warn_user
from fastbdr.policies import SampleStats
from fastbdr.training.history import StepSummary
from fastbdr.training.progress import number_occurrences
from fastbdr.training.sampler import EpochSampler

MAX_EPOCHS_WITHOUT_STEP = 2
MAX_STEPS_WITHOUT_REPEAT = 3

NOTHING_RECORDED = (
    "bdr.step() found nothing recorded since the last step, so it made no decision. Record losses "
    "with bdr.cross_entropy or bdr.record outside no_grad, or with bdr.observe"
)
STEP_OVERDUE = (
    f"more than {MAX_EPOCHS_WITHOUT_STEP} epochs have passed without a call of bdr.step(), which "
    "decides what to remove and reshuffles: call it after each epoch"
)
NO_REPEATS = (
    f"no sample was recorded twice in {MAX_STEPS_WITHOUT_REPEAT} steps. If samples never repeat, "
    "nothing can be removed from training, though they are still scored"
)
NO_PROCESS_GROUP = (
    "several processes are running, but this BDR has no process_group, so it neither shards the "
    "data nor exchanges its losses: pass process_group=torch.distributed.group.WORLD"
)
MISSING_SAMPLES = (
    "{count:,} of the {total:,} samples from bdr.sampler reached no loss, since {cause}"
)
SKIPPED_TWICE = (
    "the resumed epoch was also fast-forwarded. bdr.sampler already omits the completed samples, "
    "so do not skip batches after bdr.load_state_dict"
)
SHARDED_TWICE = (
    "the loader shards them again, or drops batches. With a process_group bdr.sampler is already "
    "sharded, so do not wrap it in a distributed sampler"
)
DROPPED_BATCHES = "the loader or the training loop drops or filters batches"
REPEATED_SAMPLES = (
    "{count:,} samples that the loaded state had completed were trained on again in this epoch, "
    "since the loader does not use bdr.sampler, or started before bdr.load_state_dict"
)
UNSYNCHRONIZED_STATE = (
    "this state was saved between two steps by another rank, and lacks the other ranks' losses "
    "since the last step: call bdr.synchronize() on every rank before saving"
)


class Diagnostics:
    """Issues each warning at most once in a run."""

    def __init__(self, sampler: EpochSampler) -> None:
        self._sampler = sampler
        self._max_row_count = MAX_EPOCHS_WITHOUT_STEP * max(sampler.sample_count, len(sampler))
        self._row_count = 0
        self._issued: set[str] = set()

    def count_rows(self, row_count: int) -> None:
        """Count a training batch, and warn if `step` is overdue."""
        self._row_count += row_count
        if self._row_count > self._max_row_count:
            self._warn_once(STEP_OVERDUE)

    def reset_row_count(self) -> None:
        self._row_count = 0

    def check_step(
        self, stats: SampleStats, history: Sequence[StepSummary], is_distributed: bool
    ) -> None:
        """Warn about a training step that cannot lead to the intended removals."""
        if len(history) == MAX_STEPS_WITHOUT_REPEAT and not self._sampler.was_read:
            row_count = sum(summary.recorded for summary in history)
            if row_count <= int(stats.has_finite_loss.count_nonzero()):
                self._warn_once(NO_REPEATS)
        if not is_distributed and _get_world_size() > 1:
            self._warn_once(NO_PROCESS_GROUP)

    def check_coverage(self, trained_mask: Tensor, batch_size: int, has_dataset: bool) -> None:
        """Compare the samples that all ranks trained on with those that the sampler planned.

        Samples missing at the end of the order are no error: `drop_last`, or a step in mid-epoch
        behind a prefetching loader, leaves those.
        """
        sampler = self._sampler
        if has_dataset and not sampler.has_repeats:
            repeated_count = int(trained_mask[sampler.progress.completed].count_nonzero())
            if repeated_count:
                self._warn_once(REPEATED_SAMPLES, count=repeated_count)
        if not sampler.is_exhausted:
            return
        max_missing_count = max(batch_size * sampler.num_replicas - 1, 0)
        if not sampler.has_repeats:  # A count then usually saves computing the order.
            planned_count = sampler.remaining_length * sampler.num_replicas
            if planned_count - int(trained_mask.count_nonzero()) <= max_missing_count:
                return
        order = sampler.get_remaining()
        if (~trained_mask[order]).count_nonzero() <= max_missing_count:
            return
        if sampler.has_repeats:
            order = order[number_occurrences(order) == 0]
        is_trained = trained_mask[order]
        positions = is_trained.nonzero()[:, 0]
        if len(positions) == 0 or positions[-1] + 1 - len(positions) <= max_missing_count:
            return
        is_contiguous = positions[-1] + 1 - positions[0] == len(positions)
        if sampler.progress.is_resumed and is_contiguous:
            cause = SKIPPED_TWICE
        else:
            cause = SHARDED_TWICE if _get_world_size() > 1 else DROPPED_BATCHES
        missing_count = len(order) - len(positions)
        self._warn_once(MISSING_SAMPLES, count=missing_count, total=len(order), cause=cause)

    def _warn_once(self, template: str, **values: object) -> None:
        if template not in self._issued:
            self._issued.add(template)
            warn_user(template.format(**values))


def _get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
