import csv

import pytest

import fastbdr


@pytest.fixture
def export(tmp_path):
    def read(bdr, **options):
        bdr.export_suspects(tmp_path / "suspects.csv", **options)
        with (tmp_path / "suspects.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read


def test_rows_are_complete_and_ranked(make_bdr, export):
    bdr = make_bdr(size=5000, remove=False)[0]
    bdr.exclude(range(20))
    rows = export(bdr)
    assert sorted(int(row["index"]) for row in rows) == list(range(5000))
    assert [row["removed"] for row in rows] == ["1"] * 20 + ["0"] * 4980
    assert list(rows[0]) == ["index", "id", "score", "removed", "label", "preferred"]
    scores = [float(row["score"]) for row in rows[20:]]
    assert scores == sorted(scores, reverse=True)
    rows_by_index = {int(row["index"]): row for row in rows}
    for suspect in bdr.suspects(50):
        row = rows_by_index[suspect.index]
        assert (int(row["label"]), int(row["preferred"])) == (suspect.label, suspect.predicted)
        assert float(row["score"]) == pytest.approx(suspect.score, rel=1e-5)


def test_unrecorded_sample_has_empty_cells(export):
    (row,) = export(fastbdr.BDR(1))
    assert (row["score"], row["label"], row["preferred"]) == ("", "", "")


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_formulas_are_escaped(make_bdr, export, name):
    row = export(make_bdr(ids=[name] * 200)[0], classes=[name] * 4)[0]
    assert row["id"] == row["label"] == row["preferred"] == f"'{name}"


@pytest.mark.parametrize("name", ['a,"b"\nc', "-1", "-1.5", "ß 写真"])
def test_plain_names_round_trip(make_bdr, export, name):
    row = export(make_bdr(ids=[name] * 200)[0], classes=[name] * 4)[0]
    assert row["id"] == row["label"] == name


def test_formulas_after_separators_are_escaped(make_bdr, export):
    row = export(make_bdr(ids=["a;=1+1;b\n@c"] * 200)[0])[0]
    assert row["id"] == "a;'=1+1;b\n'@c"
