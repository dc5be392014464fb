"""Times `bdr.report` on a million samples of a thousand classes, with images and a test set."""

import tempfile
from pathlib import Path
from time import perf_counter

import torch

import fastbdr

SAMPLE_COUNT, CLASS_COUNT, TEST_SAMPLE_COUNT, BATCH_SIZE = 1_000_000, 1000, 50_000, 10_000


class RandomImages:
    """Uniform noise, the worst case for compression."""

    def __getitem__(self, index):
        return torch.rand(3, 224, 224)


def main():
    torch.manual_seed(0)
    ids = [f"train/photo_{index:07}.jpg" for index in range(SAMPLE_COUNT)]
    bdr = fastbdr.BDR(SAMPLE_COUNT, policy=fastbdr.Periodic(every_epochs=1), ids=ids)
    logits, labels = (
        torch.randn(TEST_SAMPLE_COUNT, CLASS_COUNT),
        torch.randint(CLASS_COUNT, (SAMPLE_COUNT,)),
    )
    for _ in range(3):
        for index in bdr.indices().split(BATCH_SIZE):
            bdr.observe(logits[: len(index)], labels[index], index)
        bdr.step()

    test = logits, labels[:TEST_SAMPLE_COUNT]
    with tempfile.TemporaryDirectory() as directory:
        report_path, csv_path = Path(directory, "report.html"), Path(directory, "suspects.csv")
        start_time = perf_counter()
        bdr.report(report_path, images=RandomImages(), test=test, test_images=RandomImages())
        report_time = perf_counter()
        bdr.export_suspects(csv_path)
        print(
            f"report: {report_time - start_time:.2f} s, {report_path.stat().st_size / 1e6:.1f} MB"
        )
        print(f"CSV of every sample: {perf_counter() - report_time:.2f} s")


if __name__ == "__main__":
    main()
