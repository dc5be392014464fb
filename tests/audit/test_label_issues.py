"""The exports of `LabelIssues`."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fastbdr import LabelIssues

COLUMNS = ["index", "flagged", "score", "label", "suggested_label", "predicted_label"]


@pytest.fixture
def issues():
    return LabelIssues(
        flagged=np.array([False, True, False, True]),
        scores=np.array([-1, 2, 0.5, 3], np.float32),
        classes=np.array(["<ant>", "=bee"]),
        label_indices=np.array([0, 0, 1, 1]),
        predicted_indices=np.array([0, 1, 0, 0]),
        suggested_indices=np.array([0, 1, 1, 0]),
        noise_rate=0.45,
        class_noise_rates=np.array([0.5, 0.4]),
        reason="a reason",
    )


def read_csv(issues, directory, **options):
    issues.to_csv(directory / "issues.csv", **options)
    return pd.read_csv(directory / "issues.csv", dtype=str, keep_default_na=False)


def test_dataframe_is_in_input_order(issues):
    frame = issues.to_pandas()
    assert frame.columns.tolist() == COLUMNS
    assert frame.iloc[2].tolist() == [2, False, 0.5, "=bee", "=bee", "<ant>"]


def test_dataframe_keeps_integer_labels_beside_names(issues):
    frame = replace(issues, classes=np.array([4, 9]), class_names={0: "a", 1: "b"}).to_pandas()
    assert frame["label"].dtype == np.int64
    assert frame["suggested_label"].tolist() == [4, 9, 9, 4]
    assert frame["suggested_label_name"].tolist() == ["a", "b", "b", "a"]


def test_csv_is_ranked_and_has_an_empty_review_column(issues, tmp_path):
    table = read_csv(issues, tmp_path)
    assert table.columns.tolist() == [*COLUMNS[:5], "reviewed_label", "predicted_label"]
    assert table["index"].tolist() == ["3", "1", "2", "0"]
    assert table.iloc[0].tolist() == ["3", "1", "3.0", "'=bee", "<ant>", "", "<ant>"]


@pytest.mark.parametrize("classes", [[False, True], [-0.5, 0.1234567891], [-1, 2**60]], ids=str)
def test_csv_labels_are_exact(issues, tmp_path, classes):
    table = read_csv(replace(issues, classes=np.array(classes)), tmp_path)
    assert table["label"].tolist()[:2] == [str(classes[1]), str(classes[0])]


def test_extra_columns_follow_their_rows(issues, tmp_path):
    text = pd.Series(["a", "b", "c", "@d"], index=[3, 2, 1, 0])
    table = read_csv(issues, tmp_path, extra_columns={"text": text})
    assert table["text"].tolist() == ["'@d", "b", "c", "a"]
    with pytest.raises(ValueError, match="must have length 4, got 3"):
        read_csv(issues, tmp_path, extra_columns={"text": text[1:]})
    with pytest.raises(ValueError, match="standard column, got 'score'"):
        read_csv(issues, tmp_path, extra_columns={"score": text})


def test_expand_maps_rows_and_duplicates(issues, tmp_path):
    issues = replace(issues, duplicate_of=np.array([-1, -1, 1, -1]), outlier_scores=np.ones(4))
    expanded = issues.expand([0, 2, 3, 5], 6)
    assert expanded.duplicate_of.tolist() == [-1, -1, -1, 2, -1, -1]
    assert expanded.suggested_labels.tolist() == ["<ant>", None, "=bee", "=bee", None, "<ant>"]
    assert read_csv(expanded, tmp_path)["index"].tolist() == ["5", "2", "3", "0", "1", "4"]
    expanded.to_html(tmp_path / "report.html", list("abcdef"))
    assert "2 of 6 samples flagged" in (tmp_path / "report.html").read_text("utf-8")


def test_repr_summarises_the_result(issues):
    expected = "<LabelIssues: 2 of 4 samples flagged, 2 classes, estimated noise rate 45.0%>"
    assert repr(issues) == repr(pickle.loads(pickle.dumps(issues))) == expected


def test_notebook_table_is_ranked_and_escaped(issues):
    first_row = "<tr><td>3</td><td>True</td><td>3</td><td>=bee</td><td>&lt;ant&gt;</td></tr>"
    assert issues._repr_html_().partition("</thead>")[2].strip().startswith(first_row)


def test_samples_of_another_length_raise_value_error(issues, tmp_path):
    with pytest.raises(ValueError, match="samples must have length 4, got 2"):
        issues.to_html(tmp_path / "report.html", ["a", "b"])
