"""Writes reviews, and runs `fastbdr apply` on them."""

import csv

from fastbdr.audit.source import Source
from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.table import Table
from fastbdr.cli import main

DEFAULT_OPTIONS = ReadOptions(label="label")


def write_review(path, reviews, *, convert=str, options=DEFAULT_OPTIONS, with_source=True):
    """Write the review of the table at `path`, sorted and saved as a German Excel does."""
    table = Table(path, options)
    labels = table.cells[table.find_label_column()].tolist()
    rows = [
        {"index": index, "flagged": 0, "label": convert(name), "suggested_label": convert(name)}
        | {"reviewed_label": reviews.get(index, "")}
        | ({"source": Source(table.compute_checksum(), options).format()} if with_source else {})
        for index, name in enumerate(labels)
    ]
    review_path = path.with_name("issues.csv")
    with review_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: row["label"], reverse=True))
    return review_path


def run_apply(path, review_path, *options):
    original, output_path = path.read_bytes(), path.with_name(f"clean-{path.name}")
    main(["apply", str(path), str(review_path), "--out", str(output_path), *options])
    assert path.read_bytes() == original
    return output_path
