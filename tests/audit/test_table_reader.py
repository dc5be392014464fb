import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastbdr.audit.tables.base import ReadOptions
from fastbdr.audit.tables.columns import ColumnType, parse_table
from fastbdr.audit.tables.encoding import encode_table
from fastbdr.audit.tables.table import Table
from fastbdr.errors import InputError

LENGTHS = [i % 5 + 0.5 for i in range(30)]
WIDTHS = [(i * 7) % 11 - 3 for i in range(30)]
LABELS = ["rosé" if i % 3 else "blue iris" for i in range(30)]
FRAME = pd.DataFrame({"length": LENGTHS, "width": WIDTHS, "kind": LABELS})
CLEAN = FRAME.to_csv(index=False)
HEADERLESS = CLEAN.partition("\n")[2]
NUMERIC = HEADERLESS.replace("rosé", "10").replace("blue iris", "9")


@pytest.fixture
def read(tmp_path):
    def read_table(content, name="table.csv", ignore=(), **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_table(Table(path, ReadOptions(**options)), ignore)

    return read_table


@pytest.fixture
def read_column(read):
    def read_cells(cells, name="x", **options):
        frame = FRAME.assign(**{name: np.resize(cells, len(FRAME))})
        return read(frame.to_csv(index=False, sep=";"), label="kind", **options).columns[-1]

    return read_cells


def assert_equals_clean(parsed):
    assert parsed.labels.tolist() == LABELS
    assert [c.values.tolist() for c in parsed.columns if c.values is not None] == [LENGTHS, WIDTHS]


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        pytest.param(CLEAN, 2, id="clean"),
        pytest.param(HEADERLESS, 1, id="no header"),
        pytest.param(HEADERLESS.encode("utf-8-sig"), 1, id="BOM and no header"),
        pytest.param(CLEAN.replace(",", ";").replace("\n", "\r\n"), 2, id="semicolons and CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), 2, id="CR"),
        pytest.param(HEADERLESS.replace(",", ";").replace(".", ","), 1, id="decimal commas"),
        pytest.param(CLEAN.replace(",", "\t").encode("utf-16"), 2, id="UTF-16 and tabs"),
        pytest.param(CLEAN.encode("cp1252"), 2, id="cp1252"),
        pytest.param(f"\n,,\n{CLEAN},,\n\n", 4, id="empty rows"),
        pytest.param(f"Flowers,,\n{CLEAN}", 3, id="padded title"),
        pytest.param(f"Flowers\n\n{HEADERLESS}", 3, id="title and no header"),
        pytest.param(f"Flowers, measured in May\n{CLEAN}", 3, id="title with a comma"),
        pytest.param(CLEAN.replace("é", "e\u0301", 1), 2, id="decomposed accent"),
        pytest.param(CLEAN.replace("\n", ",,\n").replace(",", ", "), 2, id="padding"),
        pytest.param(FRAME.to_csv(), 2, id="unnamed index"),
        pytest.param(
            FRAME.set_axis([i + i // 7 for i in range(30)]).to_csv(index_label="n"),
            2,
            id="row counter with gaps",
        ),
    ],
)
def test_csv_variant_matches_clean_file(read, content, first_row):
    parsed = read(content)
    assert_equals_clean(parsed)
    assert parsed.labels.index.tolist() == list(range(first_row, first_row + 30))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.CSV.GZ", lambda path: path.write_bytes(gzip.compress(CLEAN.encode()))),
        ("a.zip", lambda path: FRAME.to_csv(path, index=False)),
        ("a.tsv.xz", lambda path: FRAME.to_csv(path, index=False, sep="\t")),
        ("a.jsonl.bz2", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("a.xlsx", lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1)),
        ("a.parquet", FRAME.to_parquet),
    ],
)
def test_format_matches_csv(read, tmp_path, name, write):
    write(tmp_path / name)
    assert_equals_clean(read(None, name))


def test_largest_sheet_is_default(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        FRAME[:12].to_excel(writer, sheet_name="test", index=False)
        FRAME.to_excel(writer, sheet_name="train", index=False)
    assert "30 rows of the sheet 'train'" in read(None, "a.xlsx").describe()[0]
    assert len(read(None, "a.xlsx", sheet="test").labels) == 12


def test_parquet_uses_hugging_face_class_names(read, tmp_path):
    metadata = {"info": {"features": {"label": {"names": ["blue iris", "rosé"]}}}}
    columns = {"x": LENGTHS, "y": WIDTHS, "label": [int(name == "rosé") for name in LABELS]}
    table = pa.table(columns | {"tokens": [[i] for i in range(30)]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(metadata)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert_equals_clean(read(None, "a.parquet"))


@pytest.mark.parametrize(
    ("cell", "label"),
    [("rosé", "rosé"), ('"tall, ""blue"""', 'tall, "blue"'), ('5" pot', '5" pot')],
)
def test_first_accent_or_quote_after_sniffed_lines(read, cell, label):
    ascii_rows = (CLEAN + HEADERLESS * 600).replace("é", "e")
    assert read(f"{ascii_rows}1.5,2,{cell}\n1,2,rose").labels.iloc[-2] == label


def test_quoting_none_reads_unbalanced_quotes(read):
    content = CLEAN.replace(",", "\t").replace("blue", '"blue')
    with pytest.raises(InputError, match=r"line 2 has invalid quoting.*--quoting none"):
        read(content)
    assert read(content, quoting="none").labels.iloc[0] == '"blue iris'


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("", "3"),
        ("0,1,2\n", "2"),
        ("1990,2000,y\n", "Y"),
        ("a,b,Label\n", None),
        ("a,b,c_d\n", "C D"),
    ],
)
def test_label_column_selection(read, header, label):
    parsed = read(header + NUMERIC, label=label)
    assert (parsed.label_column, len(parsed.labels), set(parsed.labels)) == (2, 30, {"9", "10"})


@pytest.mark.parametrize("names", [("a", "A"), ("None", "NA"), ("007", "7")])
def test_labels_are_read_verbatim(read, names):
    content = CLEAN.replace("rosé", names[0]).replace("blue iris", names[1])
    assert set(read(content, label="kind").labels) == set(names)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "-2", "7e-1"], [1234.5, -2, 0.7]),
        (["1.234,5", "1.200", "3"], [1234.5, 1200, 3]),
        (["1\u00a0234,5", "−2,5", "3"], [1234.5, -2.5, 3]),
        (["1.234", "2.5", "3"], [1.234, 2.5, 3]),
        (["$1.50", "($2.00)", "$3"], [1.5, -2, 3]),
        (["1.5 kg", "2 kg", "30kg"], [1.5, 2, 30]),
        (["1", "n/a", "#DIV/0!", "inf", "", "2", "4"], [1, 2, 4]),
    ],
)
def test_number_formats(read_column, cells, expected):
    assert (
        read_column(cells, decimal="," if "1.200" in cells else None).values.tolist()[:3]
        == expected
    )


@pytest.mark.parametrize(("decimal", "expected"), [(".", 1200), (",", 1.2)])
def test_ambiguous_number_needs_decimal_option(read_column, decimal, expected):
    cells = ["5", "1,200", "7"]
    with pytest.raises(InputError, match=r"'1,200' in row 3 .* --decimal"):
        read_column(cells)
    assert read_column(cells, decimal=decimal).values[3] == expected


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%m/%d/%y"]
)
def test_date_formats(read_column, date_format):
    column = read_column(pd.date_range("1970-01-03", periods=30).strftime(date_format))
    assert (column.type, column.values.tolist()) == (ColumnType.DATE, list(range(2, 32)))


@pytest.mark.parametrize(("order", "expected"), [("day-first", 31), ("month-first", 1)])
def test_ambiguous_date_needs_date_order_option(read_column, order, expected):
    cells = ["01/02/1970", "03/04/1970", "05/05/1970"]
    with pytest.raises(InputError, match=r"'01/02/1970' in row 2 .* --date-order"):
        read_column(cells)
    assert read_column(cells, date_order=order).values[2] == expected


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["TRUE", "false", "True", "false"], ColumnType.BOOLEAN),
        ("x", ["north", "south", "far east", ""], ColumnType.CATEGORY),
        ("x", [*"1212121212121", "3+"], ColumnType.CATEGORY),
        ("x", [f"S{i:04}" for i in range(30)], ColumnType.ID),
        ("user_id", [i * 37 % 101 for i in range(30)], ColumnType.ID),
        ("grid", [i * 37 % 101 for i in range(30)], ColumnType.NUMBER),
        ("x", [f"my parcel is {i} days late" for i in range(30)], ColumnType.TEXT),
        ("x", [f"包裹晚了{i}天" for i in range(30)], ColumnType.TEXT),
        ("x", ["same"], ColumnType.CONSTANT),
        ("x", [0, 1, 1], ColumnType.LABEL_COPY),
        ("x", ["[1, 2]", "[3]"], ColumnType.NESTED),
    ],
)
def test_column_type_inference(read_column, name, cells, expected):
    assert read_column(cells, name).type is expected


def test_missing_cells_are_imputed_and_reported(read):
    frame = FRAME.assign(sex=["f", "m", "F.", "", "m"] * 6, note="ignored").astype(object)
    frame.loc[0, "length"] = frame.loc[29, "kind"] = ""
    parsed = read(frame.to_csv(index=False), label="KIND", ignore=["note"])
    assert parsed.describe() == [
        "30 rows, header in row 1.",
        "Label: kind (2 classes).",
        "Not scored: 1 unlabeled, from row 31.",
        "Numbers: length, width.",
        "Categories: sex.",
        "Excluded by --ignore: note.",
        "Missing cells, imputed: length (1), sex (6).",
    ]
    features = encode_table(parsed, None, "cpu").concatenate()
    assert features.shape == (29, 5)  # two numbers, and "f", "m" or missing
    assert features[0, 0] == features[2, 0]  # the median, 2.5
    np.testing.assert_allclose(features[:, :2].std(0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        ("", None, "the file is empty"),
        (bytes(range(256)), None, "binary data"),
        ("just one column\nof text\n", None, "--delimiter"),
        ("a,b,label\n", None, "no data rows"),
        (NUMERIC, None, "--label is required.* from 1 to 3"),
        (CLEAN, "sort", "'length', 'width', 'kind', got 'sort'"),
        (CLEAN.replace("width", "kind"), "kind", "several columns.*--label 2 or 3"),
        (CLEAN + "1.5,about 2,rosé", None, "width: expected a number in row 32, got 'about 2'"),
        (CLEAN + "1.5,2,rosé,4", None, "row 32 has more cells"),
        (CLEAN + CLEAN, "kind", "row 32 repeats the header"),
        (CLEAN + "1.5,2,Rosé.", None, "row 32 has the label 'Rosé.', and row 3 has 'rosé'"),
        (NUMERIC + "1.5,2,9.0", "3", "'9.0'.*use one spelling"),
        (CLEAN + '1.5,2,"rosé\n' + HEADERLESS, None, "line 32 has invalid quoting"),
        (CLEAN + "75,62,Total", None, "row 32 holds the totals"),
        (CLEAN + ",,End of report", None, "row 32 holds only"),
        ("1990,2000,y\n" + NUMERIC, "3", "row 1 may be a header"),
        (CLEAN.replace("blue iris", "rosé"), "kind", "1 distinct values"),
        (FRAME[["kind"]].to_csv(), None, "no feature column"),
    ],
    ids=lambda value: "" if len(value or "") > 60 else None,
)
def test_invalid_table_raises_input_error(read, content, label, message):
    with pytest.raises(InputError, match=message):
        read(content, label=label)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.zip", "a.jsonl"])
def test_corrupt_file_raises_input_error(read, name):
    with pytest.raises(InputError, match=r"cannot read the file|line 1 must be one JSON object"):
        read(CLEAN, name)
