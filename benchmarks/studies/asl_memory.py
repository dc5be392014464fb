"""The peak memory of `fastbdr asl` as the images grow from 5,800 to the full set's 87,000.

The larger sets are links to the 5,800 images in FASTBDR_DATA. Each link gets its own copy of the
stored features, so all but the extraction is measured at full size. Linux only.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from fastbdr.audit.images import list_images
from fastbdr.experiments.vgg_features import _TABLE_NAME, FeatureStore, _get_fingerprint, _get_key

STUDY_ARGUMENTS = "-m fastbdr asl --epochs 1 --seeds 1 --only adam --policy none"


def main():
    data = Path(os.environ["FASTBDR_DATA"]).resolve()
    with closing(FeatureStore(data / "asl_vgg16.sqlite")) as store:
        images = store.update(list_images(data / "asl_alphabet"))
        maps = store.read(images).numpy()
    for copy_count in (1, 5, 15):
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary).resolve()
            replicate_images(images, maps, copy_count, directory)
            print(
                f"{copy_count * len(images):,} images: {measure_peak_megabytes(directory):,.0f} MB",
                flush=True,
            )


def replicate_images(images, maps, copy_count, directory):
    FeatureStore(directory / "features.sqlite").close()
    with closing(sqlite3.connect(directory / "features.sqlite")) as database, database:
        for path, features in zip(images, maps, strict=True):
            for copy in range(copy_count):
                link = directory / "images" / path.parent.name / f"{copy}-{path.name}"
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
                row = _get_key(link), _get_fingerprint(link), features.tobytes()
                database.execute(f"INSERT INTO {_TABLE_NAME} VALUES (?, ?, ?)", row)


def measure_peak_megabytes(directory):
    command = [
        sys.executable,
        *STUDY_ARGUMENTS.split(),
        "--data",
        directory / "images",
        "--out",
        directory,
    ]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("the study failed")
    return usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    main()
