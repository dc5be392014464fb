"""Which class gets which wrong label."""

import torch
from torch import Tensor

SLOTS_PER_ANCHOR = 12
MIN_LOG_LIFT = -2.0  # anchors don't show the noise of hard samples, so no pair counts as noise-free


class NoiseTransitionEstimate:
    """The counts of each (predicted class, other label) pair among the anchors.

    They are shrunk towards uniform noise by a gamma-Poisson model: the less they vary beyond
    chance, the more. With many classes the pairs share a hash table, whose size depends on the
    number of anchors and not on the number of classes.
    """

    def __init__(
        self, predicted_label: Tensor, given_label: Tensor, class_count: int, device: torch.device
    ) -> None:
        """Take the anchors' labels on the CPU, and serve `compute_log_lift` on `device`."""
        self._class_count = class_count
        self._slot_count = min(class_count**2, SLOTS_PER_ANCHOR * len(given_label) + 1)
        pairs = self._encode_pairs(predicted_label, given_label)[predicted_label != given_label]
        pairs, counts = pairs.unique(return_counts=True)

        sizes = predicted_label.bincount(minlength=class_count).float()
        expected = sizes * (counts.sum() + 1) / (sizes.sum().clamp(min=1) * (class_count - 1))
        # The dispersion comes from the second factorial moment. Pearson's weights keep a large
        # class without noise from hiding the transitions of the small ones.
        moment = float((counts * (counts - 1) / expected[pairs // class_count]).sum())
        dispersion = max(moment / max(float(expected.sum()) * (class_count - 1), 1) - 1, 0)
        observed = counts.new_zeros(self._slot_count).index_add_(
            0, pairs % self._slot_count, counts
        )
        self._log_observed: Tensor = (dispersion * observed.float()).log1p().to(device)
        self._log_expected: Tensor = (dispersion * expected).log1p().to(device)

    def compute_log_lift(self, true_class: Tensor, given_label: Tensor) -> Tensor:
        """Return the log of how much more often `true_class` gets the label than uniformly."""
        true_class = true_class.clamp(min=0)
        slots = self._encode_pairs(true_class, given_label.clamp(min=0))
        if self._slot_count < self._class_count**2:
            slots %= self._slot_count
        log_observed = self._log_observed.index_select(0, slots)
        return log_observed.sub_(self._log_expected.index_select(0, true_class))

    def _encode_pairs(self, true_class: Tensor, given_label: Tensor) -> Tensor:
        return torch.add(given_label, true_class.long(), alpha=self._class_count)
