"""Synthetic inputs with a fifth of the labels flipped."""

import numpy as np


def make_noisy_logits(sample_count=2000, class_count=4):
    """Return true labels, noisy labels and float32 logits, which also serve as features."""
    rng = np.random.default_rng(0)
    true_labels = np.arange(sample_count) % class_count
    offsets = rng.integers(1, class_count, sample_count) * (rng.random(sample_count) < 0.2)
    logits = rng.standard_normal((sample_count, class_count), np.float32)
    logits[np.arange(sample_count), true_labels] += 4 + np.log(class_count)
    return true_labels, (true_labels + offsets) % class_count, logits
