import gzip

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.cli import main
from tests.audit.reviews import run_apply, write_review


@pytest.fixture
def make_table(tmp_path):
    def write_table(*classes):
        rows = [f"{index}.50,{classes[index % len(classes)]}\n" for index in range(12)]
        (tmp_path / "table.csv").write_text("".join(["x,label\n", *rows]))
        return tmp_path / "table.csv"

    return write_table


def read_labels(path):
    return pd.read_csv(path, dtype=str, na_filter=False)["label"].tolist()


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-8-sig"), ("a.csv.gz", "utf-16")])
def test_csv_copy_is_byte_identical_outside_edits(tmp_path, name, encoding):
    lines = [
        "Export\r\n",
        'id;"text";Label\r\n',
        '007;"two\r\nlines; ""quoted""";"a;b"\r\n',
        "\r\n",
        '1,50; 5" é;NA\n',
        '1e3;"=1+1";NA\r\n',
        "9;no label\r\n",
        '4;;"a;b"',
    ]
    compress, decompress = (gzip.compress, gzip.decompress) if "gz" in name else (bytes, bytes)
    path = tmp_path / name
    path.write_bytes(compress("".join(lines).encode(encoding)))
    lines[2:7] = [
        '007;"two\r\nlines; ""quoted""";NA\r\n',
        "\r\n",
        '1,50; 5" é;"a;b"\n',
        "9;no label;NA\r\n",
    ]
    options = ReadOptions(label="label", delimiter=";")
    review_path = write_review(path, {0: "NA", 1: "a;b", 2: "Drop", 3: " na "}, options=options)
    assert decompress(run_apply(path, review_path).read_bytes()) == "".join(lines).encode(encoding)


def test_json_lines_copy_keeps_types_and_spelling(tmp_path):
    lines = [
        '{"meta": {"label": 5}, "label":1, "x": 1.10}\r\n',
        "\n",
        '{"x": 12345678901234567890, "label": 2}\n',
        '{"x": "\\u00e9"}\n',
        '{"x": null, "label": 1}',
    ]
    path = tmp_path / "a.jsonl"
    path.write_text("".join(lines), newline="")
    output_path = run_apply(path, write_review(path, {0: "2.0", 1: "drop", 2: "1"}))
    expected = [lines[0].replace(":1,", ":2,"), "\n", '{"x": "\\u00e9", "label": 1}\n', lines[4]]
    assert output_path.read_bytes().decode() == "".join(expected)


@pytest.mark.parametrize("label_type", [pa.int8(), pa.dictionary(pa.int8(), pa.string())])
def test_parquet_copy_keeps_schema(tmp_path, label_type):
    def make_table(ids, labels):
        labels = pa.array(map(str, labels)).cast(label_type)
        columns = {"id": ids, "tokens": [[id_] for id_ in ids], "label": labels}
        return pa.table(columns, metadata={"origin": "test"})

    path = tmp_path / "a.parquet"
    pq.write_table(make_table([2**60 + 1, None, 3, 4], [1, 2, 1, 2]), path, compression="zstd")
    output_path = run_apply(path, write_review(path, {0: "2", 2: "drop"}))
    assert pq.read_metadata(output_path).row_group(0).column(0).compression == "ZSTD"
    output = pq.read_table(output_path)
    assert output.to_pydict() == make_table([2**60 + 1, None, 4], [2, 2, 2]).to_pydict()
    assert output.schema.equals(pq.read_schema(path), check_metadata=True)


@pytest.mark.parametrize("binary_type", [pa.large_binary(), pa.binary(1), pa.binary_view()])
def test_parquet_copy_keeps_binary_and_view_columns(tmp_path, binary_type):
    def make_table(values, labels):
        columns = pa.array(values, binary_type), pa.array(labels, pa.string_view())
        return pa.table(columns, ["data", "label"])

    path = tmp_path / "a.parquet"
    pq.write_table(make_table([b"\xff", b"\xfe", b"\xfd", None], ["a", "b", "a", "b"]), path)
    output = pq.read_table(run_apply(path, write_review(path, {0: "b", 2: "drop"})))
    assert output.equals(make_table([b"\xff", b"\xfe", None], ["b", "b", "b"]))


@pytest.mark.parametrize(
    "spellings",
    [
        {"007": "7", "010": "10"},
        {"1.0": "1", "2.5": "2,5"},
        {"true": "WAHR", "false": "FALSCH"},
        {"2024-01-05": "05.01.2024", "1-2": "01. Feb"},
        {"=a": "'=a", "@b": "'@b"},
    ],
)
@pytest.mark.parametrize("entry_is_converted", [False, True])
def test_review_survives_spreadsheet_conversion(make_table, spellings, entry_is_converted):
    first, second = spellings
    path = make_table(first, second)
    entry = spellings[second] if entry_is_converted else second
    output_path = run_apply(path, write_review(path, {0: entry}, convert=spellings.get))
    assert read_labels(output_path) == [second, second, *[first, second] * 5]


@pytest.mark.parametrize(
    ("classes", "entry", "message", "explicit_entry", "expected"),
    [
        (("007", "7"), "7", "matches the classes", "class 7", ["7", "7"]),
        (("keep", "drop"), "drop", "is also a class", "class drop", ["drop", "drop"]),
        (("keep", "drop"), "drop", "is also a class", "drop sample", ["drop", "keep"]),
    ],
)
def test_ambiguous_entry_needs_explicit_form(
    make_table, classes, entry, message, explicit_entry, expected
):
    path, convert = make_table(*classes), lambda name: name.lstrip("0")
    with pytest.raises(SystemExit, match=message):
        run_apply(path, write_review(path, {0: entry}, convert=convert))
    output_path = run_apply(path, write_review(path, {0: explicit_entry}, convert=convert))
    assert read_labels(output_path)[:2] == expected


def test_review_may_have_a_title_and_a_capitalized_header(make_table):
    path = make_table("cat", "dog")
    review_path = write_review(path, {0: "dog"})
    header, _, rows = review_path.read_text("utf-8-sig").partition("\n")
    review_path.write_text(f"Checked in May\n\n{header.title()}\n{rows}")
    assert read_labels(run_apply(path, review_path)) == ["dog", "dog", *["cat", "dog"] * 5]


def test_review_overrides_accepted_suggestions(make_table):
    path = make_table("cat", "dog")
    review_path = write_review(path, {2: "cat"})
    review = pd.read_csv(review_path, sep=";", index_col="index")
    review.loc[[0, 2, 4], "suggested_label"] = "dog"
    review.loc[[0, 2], "flagged"] = 1
    review.loc[[0, 2, 4]].to_excel(review_path := review_path.with_suffix(".xlsx"))
    assert run_apply(path, review_path).read_bytes() == path.read_bytes()
    output_path = run_apply(path, review_path, "--accept-suggestions")
    assert read_labels(output_path) == ["dog", "dog", *["cat", "dog"] * 5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n0;0;cat;cat;", "\n0;0;cat;cat;dgo", "got 'dgo'; did you mean 'dog'"),
        ("\n0;0;cat", "\n0;0;dog", "has the label 'dog', but the data has 'cat'"),
        ("\n0;", "\n2;", "index must be a unique integer"),
        ("\n0;", "\n12;", "from 0 to 11, got '12'"),
        ("reviewed_label", "notes", "expected the columns of issues.csv"),
        ("\n0;", "\n;;cat;;;\n0;", "the same source, but rows 2 and 8 differ"),
        ("sha256=", "sha256=0", "source must be"),
    ],
)
def test_invalid_review_writes_nothing(make_table, old, new, message):
    path = make_table("cat", "dog")
    review_path = write_review(path, {})
    review_path.write_text(review_path.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        run_apply(path, review_path)
    assert {file.name for file in path.parent.iterdir()} == {"table.csv", "issues.csv"}


@pytest.mark.parametrize(
    ("with_source", "old", "new"),
    [(True, "3.50", "3.51"), (False, "cat", "cow"), (False, "0.50,cat\n", "")],
)
def test_review_of_other_data_is_rejected(make_table, with_source, old, new):
    path = make_table("cat", "dog")
    review_path = write_review(path, {0: "dog"}, with_source=with_source)
    assert read_labels(run_apply(path, review_path))[0] == "dog"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=r"other data|review the same data"):
        run_apply(path, review_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("table.csv", "must not be an input"),
        ("link.csv", "must not be an input"),
        ("issues.csv", "must not be an input"),
        ("clean.parquet", "must have the format of table.csv"),
    ],
)
def test_invalid_output_path_is_rejected(make_table, name, message):
    path = make_table("cat", "dog")
    path.with_name("link.csv").symlink_to(path)
    with pytest.raises(SystemExit, match=message):
        main(["apply", str(path), str(write_review(path, {})), "--out", str(path.with_name(name))])
