"""Per-step learning-rate schedules in epochs of varying length."""

from collections.abc import Sized
from typing import Any

from fastbdr.policies.base import check_positive_integer


def count_scheduler_steps(step: int, step_count: int, full_step_count: int) -> int:
    """Return the scheduler steps for optimizer step `step`, from 1, of `step_count` in an epoch.

    They sum to `full_step_count` over the epoch, spread evenly as in Bresenham's algorithm.
    """
    return step * full_step_count // step_count - (step - 1) * full_step_count // step_count


class PacedSchedule:
    """Steps a scheduler as often in a shortened epoch as in a full one, so its decay completes.

    Create it while the loader has its full length, so before loading a checkpoint, and call `step`
    after each optimizer step.

    Args:
        scheduler: A learning-rate scheduler that expects one step for each optimizer step.
        loader: The training loader, whose length is read at the start of each epoch.
        accumulation: The number of batches in an optimizer step. An epoch's last may have fewer.

    Raises:
        ValueError: `accumulation` is not a positive integer.
    """

    def __init__(self, scheduler: Any, loader: Sized, accumulation: int = 1) -> None:
        check_positive_integer("accumulation", accumulation)
        self.scheduler = scheduler
        self._loader, self._accumulation = loader, accumulation
        self._full_step_count = self._count_optimizer_steps()
        self._step_count = self._step = 0

    def step(self) -> None:
        """Advance the scheduler by its share of one optimizer step."""
        if self._step == self._step_count:
            self._step_count, self._step = self._count_optimizer_steps(), 0
        self._step += 1
        for _ in range(count_scheduler_steps(self._step, self._step_count, self._full_step_count)):
            self.scheduler.step()

    def get_last_lr(self) -> Any:
        """Forward the call to the scheduler.

        Returns:
            The learning rate of each parameter group.
        """
        return self.scheduler.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        """Export the state.

        Returns:
            The scheduler's state, and the position in the epoch.
        """
        pace = self._full_step_count, self._step_count, self._step
        return {"scheduler": self.scheduler.state_dict(), "pace": pace}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheduler and the position in the epoch.

        Args:
            state: The result of `state_dict`.
        """
        self.scheduler.load_state_dict(state["scheduler"])
        self._full_step_count, self._step_count, self._step = state["pace"]

    def _count_optimizer_steps(self) -> int:
        return max(-(-len(self._loader) // self._accumulation), 1)
