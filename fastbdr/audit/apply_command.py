"""`fastbdr apply`: writes a corrected copy of a table, or a manifest of images."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fastbdr.audit.images import get_class_names, iter_readable_images, list_images, open_image
from fastbdr.audit.output import create_output_directory
from fastbdr.audit.review import Corrections, Review
from fastbdr.audit.source import compute_images_checksum
from fastbdr.audit.tables.base import Edits, ReadOptions
from fastbdr.audit.tables.formats import get_format
from fastbdr.audit.tables.table import Table, prefix_errors
from fastbdr.errors import InputError
from fastbdr.report.csv_export import escape_cell, write_csv


def run_apply(
    path: Path, review_path: Path, output_path: Path, *, label: str | None, accept_suggestions: bool
) -> None:
    """Apply the review at `review_path` to the data at `path`, and write `output_path`.

    Args:
        path: The audited table or image directory, which is not modified.
        review_path: The edited issues.csv.
        output_path: The corrected table, or the manifest.
        label: The label column, for a review that has no `source` column.
        accept_suggestions: Whether flagged rows without a review take their suggested label.

    Raises:
        InputError: The review is invalid or of other data, or `output_path` is an input.
    """
    _check_not_input(output_path, [path, review_path])
    with prefix_errors(review_path):
        review = Review(review_path)
    if path.is_dir():
        directory = path.resolve()
        paths = _list_readable_images(directory, review_path.parent)
        _check_not_input(output_path, paths)
        labels, checksum = (
            get_class_names(directory, paths),
            compute_images_checksum(directory, paths),
        )
        write_output = partial(_write_manifest, [p.relative_to(directory) for p in paths], labels)
    else:
        if get_format(output_path) is not get_format(path):
            raise InputError(f"--out must have the format of {path.name}, got {output_path.name}")
        options = review.source.options if review.source else ReadOptions()
        with prefix_errors(path):
            table = Table(path, replace(options, label=label or options.label))
            label_column = table.find_label_column()
        labels, checksum = table.cells[label_column].tolist(), table.compute_checksum()
        write_output = partial(_write_table, table, label_column)
    with prefix_errors(review_path):
        corrections = review.get_corrections(
            labels, checksum, accept_suggestions=accept_suggestions
        )

    # The temporary file has the final name, from which the format and compression are inferred.
    create_output_directory(output_path.parent)
    with TemporaryDirectory(dir=output_path.parent) as temp_directory:
        temp_path = Path(temp_directory, output_path.name)
        write_output(corrections, temp_path)
        temp_path.replace(output_path)
    dropped_count = list(corrections.values()).count(None)
    print(
        f"Wrote {output_path}: {len(labels) - dropped_count:,} samples, "
        f"{len(corrections) - dropped_count:,} relabeled and {dropped_count:,} dropped."
    )


def _check_not_input(output_path: Path, input_paths: list[Path]) -> None:
    if not output_path.exists():
        return
    if any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise InputError(f"--out must not be an input, got {output_path}")
    if not output_path.is_file():
        raise InputError(f"--out must be a regular file, got {output_path}")


def _list_readable_images(directory: Path, output_directory: Path) -> list[Path]:
    paths = list_images(directory, output_directory)
    return [
        path for path, _ in iter_readable_images(paths, partial(open_image, min_size=1), "Reading")
    ]


def _write_manifest(
    paths: list[Path], labels: list[str], corrections: Corrections, output_path: Path
) -> None:
    new_labels = [corrections.get(index, label) for index, label in enumerate(labels)]
    kept_indices = np.flatnonzero([label is not None for label in new_labels])
    # With "./", a path that starts like a formula needs no apostrophe, and remains valid.
    cells = [path if escape_cell(path) == str(path) else f"./{path}" for path in paths]
    write_csv(output_path, {"path": cells, "label": new_labels}, kept_indices)


def _write_table(
    table: Table, label_column: int, corrections: Corrections, output_path: Path
) -> None:
    rows = table.cells.index.tolist()
    class_rows = {label: row for row, label in table.cells[label_column].drop_duplicates().items()}
    edits = Edits(
        label_column,
        {rows[index]: class_rows[label] for index, label in corrections.items() if label},
        {rows[index] for index, label in corrections.items() if label is None},
    )
    table.file.write_copy(output_path, edits)
