"""Rakshit's early-stopping rule."""

import math
from collections import deque
from statistics import fmean

from fastbdr.policies.base import check_fraction, check_positive_integer

# Accuracies are decimal fractions, so a gain of exactly `min_gain` may be rounded below it.
_TOLERANCE = 1e-12


class Plateau:
    """Early stopping on the moving average of the validation accuracy.

    Args:
        window: The number of epochs in the moving average.
        min_gain: The smallest increase over the average at the last gain that counts as a gain.
        patience: The number of consecutive epochs without a gain after which to stop.

    Raises:
        ValueError: A parameter is out of range.
    """

    def __init__(self, window: int = 5, min_gain: float = 0.001, patience: int = 10) -> None:
        check_positive_integer("window", window)
        check_fraction("min_gain", min_gain)
        check_positive_integer("patience", patience)
        self.min_gain = min_gain
        self.patience = patience
        self._accuracies: deque[float] = deque(maxlen=int(window))
        self._best_mean = -math.inf
        self._epochs_without_gain = 0

    def update(self, accuracy: float) -> bool:
        """Add one epoch's result.

        Args:
            accuracy: The validation accuracy, as a fraction.

        Returns:
            True if training should stop.

        Raises:
            ValueError: `accuracy` is outside [0, 1].
        """
        accuracy = float(accuracy)
        check_fraction("accuracy", accuracy)
        self._accuracies.append(accuracy)
        mean = fmean(self._accuracies)
        if mean - self._best_mean > max(self.min_gain - _TOLERANCE, _TOLERANCE):
            self._best_mean, self._epochs_without_gain = mean, 0
        else:
            self._epochs_without_gain += 1
        return self._epochs_without_gain >= self.patience
