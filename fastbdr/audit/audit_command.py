"""`fastbdr audit`: scores the labels of a table or an image directory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fastbdr.audit.find import find_label_issues
from fastbdr.audit.images import get_class_names, list_images
from fastbdr.audit.label_issues import LabelIssues
from fastbdr.audit.models import predict_out_of_sample
from fastbdr.audit.output import archive_results, create_output_directory
from fastbdr.audit.source import Source, compute_images_checksum
from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.columns import parse_table
from fastbdr.audit.tables.encoding import Features, encode_table
from fastbdr.audit.tables.table import Table, format_row_ids, prefix_errors
from fastbdr.errors import InputError
from fastbdr.report.summary import format_headline
lazy from fastbdr.audit.encoders import ImageEncoder

_ISSUES_FILE, _REPORT_FILE = "issues.csv", "report.html"
_MAX_PROBABILITY_COUNT = 10**8  # samples × classes; beyond it, `find_label_issues` predicts
_MAX_EXPORTED_COLUMNS = 100


@dataclass(frozen=True)
class AuditOptions:
    """The options of `fastbdr audit`."""

    output_directory: Path
    read_options: ReadOptions
    ignore: Sequence[str]
    model_name: str | None
    device: str
    noise_rate: float | None


def run_audit(path: Path, options: AuditOptions) -> None:
    """Audit the table or image directory at `path`, and write issues.csv and report.html."""
    directory = options.output_directory
    if any(path.resolve() == (directory / name).resolve() for name in (_ISSUES_FILE, _REPORT_FILE)):
        raise InputError(f"the output would replace the input {path}; pass another --out")
    create_output_directory(directory)
    issues = (_audit_images if path.is_dir() else _audit_table)(path, options)
    print(f"\n{format_headline(issues)}; {issues.reason}.")
    if options.noise_rate is None and not issues.flagged.any():
        print("All samples are ranked. To flag a known fraction of them, pass --noise-rate.")
    print(f"Wrote {directory / _ISSUES_FILE} and {directory / _REPORT_FILE}.")
    print("Fill in reviewed_label with a label or 'drop', and then run `fastbdr apply`.")


def _audit_table(path: Path, options: AuditOptions) -> LabelIssues:
    with prefix_errors(path):
        table = Table(path, options.read_options)
        parsed = parse_table(table, options.ignore)
    notes = parsed.describe()
    print(*notes, sep="\n", flush=True)
    features = encode_table(parsed, options.model_name, options.device)
    issues, model_note = _score_labels(features, parsed.labels.tolist(), options.noise_rate)
    issues = issues.expand(table.cells.index.get_indexer(parsed.labels.index), len(table.cells))
    issues = replace(issues, ids=format_row_ids(table.cells.index))

    samples = table.cells.drop(columns=parsed.label_column).rename(columns=table.get_name)
    # The label column is recorded even if it was inferred, since the inference depends on --ignore.
    label = options.read_options.label or table.get_name(parsed.label_column)
    source = Source(table.compute_checksum(), replace(options.read_options, label=label))
    _write_results(path, options, issues, samples, source, [*notes, model_note])
    return issues


def _audit_images(directory: Path, options: AuditOptions) -> LabelIssues:
    if options.ignore or options.read_options != ReadOptions():
        raise InputError(f"--label and the other table options need a file, got {directory}")
    directory = directory.resolve()
    all_paths = list_images(directory, options.output_directory)
    encoder = ImageEncoder(options.model_name, options.device)
    embeddings = encoder.embed(all_paths)
    paths = list(embeddings)
    labels = get_class_names(directory, paths)
    note = f"{len(paths):,} images in {len(set(labels)):,} classes."
    if unreadable_count := len(all_paths) - len(paths):
        note += f" Unreadable files: {unreadable_count:,}."
    print(note, flush=True)
    matrix = np.stack(list(embeddings.values()))
    features = Features(matrix[:, :0], matrix, encoder.model_name)
    issues, model_note = _score_labels(features, labels, options.noise_rate)
    issues = replace(issues, ids=[str(path.relative_to(directory)) for path in paths])
    source = Source(compute_images_checksum(directory, paths))
    _write_results(directory, options, issues, paths, source, [note, model_note])
    return issues


def _score_labels(
    features: Features, labels: list[str], noise_rate: float | None
) -> tuple[LabelIssues, str]:
    """Return the issues, and a sentence that names the model."""
    label_values = np.array(labels, dtype=object)
    label_indices, classes = pd.factorize(label_values, sort=True)
    if (class_count := np.count_nonzero(np.bincount(label_indices) >= 2)) < 2:
        raise InputError(f"at least 2 classes must have 2 or more samples, got {class_count}")
    if len(labels) * len(classes) <= _MAX_PROBABILITY_COUNT:
        probabilities, model = predict_out_of_sample(features, label_indices)
    else:
        probabilities, model = None, "a vote of the nearest neighbors, and a linear probe"
    note = f"Model: {model}"
    note += f", on embeddings from {features.model_name}." if features.model_name else "."
    print(note, flush=True)
    issues = find_label_issues(
        label_values, probabilities, features=features.concatenate(), noise_rate=noise_rate
    )
    return issues, note


def _write_results(
    path: Path,
    options: AuditOptions,
    issues: LabelIssues,
    samples: pd.DataFrame | list[Path],
    source: Source,
    notes: list[str],
) -> None:
    columns = {}
    if isinstance(samples, pd.DataFrame):
        # The prefix keeps the table's columns distinct from those of the audit.
        for name, cells in samples.iloc[:, :_MAX_EXPORTED_COLUMNS].items():
            columns[f"data.{name}"] = cells.to_numpy(object)
    columns["source"] = np.full(len(issues), source.format(), object)
    directory = options.output_directory
    archive_results(directory, [_ISSUES_FILE, _REPORT_FILE])
    issues.to_csv(directory / _ISSUES_FILE, extra_columns=columns)
    issues.to_html(
        directory / _REPORT_FILE, samples, title=f"Label issues in {path.name}", notes=notes
    )
