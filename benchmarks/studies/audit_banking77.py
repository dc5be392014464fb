"""The F1 and wall time of `fastbdr audit` on Banking77, with a fifth of its labels flipped.

Needs banking77/train.csv in FASTBDR_DATA. The first run's time includes the encoder's download.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

NOISE_RATE = 0.2


def main():
    table = pd.read_csv(Path(os.environ["FASTBDR_DATA"], "banking77/train.csv"))
    labels, classes = pd.factorize(table["category"], sort=True)
    generator = np.random.default_rng(0)
    flipped = generator.permutation(len(table)) < NOISE_RATE * len(table)
    shifts = flipped * generator.integers(1, len(classes), len(table))
    table["category"] = classes[(labels + shifts) % len(classes)]

    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "banking77.csv"), index=False)
        command = [sys.executable, "-m", "fastbdr", "audit", path, "--out", directory]
        start_time = perf_counter()
        subprocess.run(command, check=True)
        seconds = perf_counter() - start_time
        issues = pd.read_csv(Path(directory, "issues.csv"), index_col="index").sort_index()
    is_restored = issues["suggested_label"] == classes[labels]
    print(f"\nF1 {f1_score(flipped, issues['flagged']):.3f} in {seconds:.0f} s")
    print(f"Correct labels with the suggestions accepted: {is_restored.mean():.1%}")


if __name__ == "__main__":
    main()
