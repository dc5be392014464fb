"""`fastbdr apply` on Excel workbooks."""

import re
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from openpyxl.styles import Font

from fastbdr.audit.tables.xlsx.references import RowDeletion
from tests.audit.reviews import run_apply, write_review


@pytest.fixture
def workbook():
    workbook = openpyxl.Workbook()
    for row in [("x", "label"), (1.5, 7), (2.5, "007"), (3.5, 7), (4.5, "007"), (5.5, 7)]:
        workbook.active.append(row)
    workbook.active["A5"].font = Font(bold=True)
    workbook.create_sheet("notes")["A1"] = "unchanged"
    return workbook


def test_workbook_copy_keeps_sheets_types_and_formats(tmp_path, workbook):
    workbook.save(path := tmp_path / "a.xlsx")
    review_path = write_review(path, {0: "007", 1: "drop", 3: "7", 4: "drop"})
    output = openpyxl.load_workbook(run_apply(path, review_path))
    assert list(output.active.values) == [("x", "label"), (1.5, "007"), (3.5, 7), (4.5, 7)]
    assert output.active["A4"].font.bold
    assert output["notes"]["A1"].value == "unchanged"


@pytest.fixture
def rich_workbook_path(tmp_path):
    """Six samples in rows 2 to 7, with most things that can refer to a row."""
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet, summary = workbook.add_worksheet("Ann's data"), workbook.add_worksheet("summary")
        headers = [{"header": name} for name in ("x", "label", "double")]
        sheet.add_table("A1:C7", {"columns": headers})
        for row in range(2, 8):
            sheet.write_row(f"A{row}", [row, ["cat", "dog"][row % 2]])
            sheet.write_formula(f"C{row}", f"=A{row}*2", value=2 * row)
        sheet.write("B2", "cat", workbook.add_format({"bold": True}))
        sheet.set_row(5, 45)
        sheet.write_comment("A3", "dropped")
        sheet.write_comment("A6", "kept")
        sheet.conditional_format("A3:A7", {"type": "formula", "criteria": "=A3>4"})
        sheet.data_validation("B3", {"validate": "list", "source": ["cat", "dog"]})
        chart = workbook.add_chart({"type": "line"})
        chart.add_series({"values": ["Ann's data", 1, 0, 6, 0]})
        sheet.insert_chart("E7", chart)
        summary.write_formula("A1", "=SUM('Ann''s data'!A2:A7)+A7", value=27)
        workbook.define_name("last", "='Ann''s data'!$A$7")
    return path


def read_parts(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replace_in_sheet(path, pattern, replacement):
    parts, name = read_parts(path), "xl/worksheets/sheet1.xml"
    parts[name], count = re.subn(pattern, replacement, parts[name])
    assert count
    with ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)


def test_relabeling_keeps_formulas_values_and_other_parts(rich_workbook_path):
    path = rich_workbook_path
    output_path = run_apply(path, write_review(path, {0: "dog"}))
    assert read_parts(output_path) == read_parts(path) | {
        "xl/worksheets/sheet1.xml": read_parts(output_path)["xl/worksheets/sheet1.xml"]
    }
    sheet = openpyxl.load_workbook(output_path).active
    assert [cell.value for cell in sheet[2]] == [2, "dog", "=A2*2"]
    assert sheet["B2"].font.bold
    assert pd.read_excel(output_path, engine="openpyxl")["double"].tolist() == [4, 6, 8, 10, 12, 14]


def test_dropping_rows_adjusts_every_reference(rich_workbook_path):
    path = rich_workbook_path
    output_path = run_apply(path, write_review(path, {1: "drop", 3: "drop"}))
    output = openpyxl.load_workbook(output_path)
    sheet, parts = output.active, read_parts(output_path)
    assert [cell.value for cell in sheet["C"]] == ["double", "=A2*2", "=A3*2", "=A4*2", "=A5*2"]
    assert pd.read_excel(output_path, engine="openpyxl")["double"].tolist() == [4, 8, 12, 14]
    assert output["summary"]["A1"].value == "=SUM('Ann''s data'!A2:A5)+A7"
    assert output.defined_names["last"].value == "'Ann''s data'!$A$5"
    assert sheet.tables["Table1"].ref == sheet.tables["Table1"].autoFilter.ref == "A1:C5"
    assert sheet.row_dimensions[4].height == 45
    assert [(c.row, c.comment.text) for c in sheet["A"] if c.comment] == [(4, "kept")]
    assert re.findall(rb"<x:Row>(\d+)", parts["xl/drawings/vmlDrawing1.vml"]) == [b"3"]
    (rules,) = sheet.conditional_formatting
    assert (str(rules.sqref), rules.rules[0].formula) == ("A3:A5", ["A3>4"])
    assert b"dataValidation" not in parts["xl/worksheets/sheet1.xml"]
    assert b"!$A$2:$A$5<" in parts["xl/charts/chart1.xml"]
    assert re.findall(rb"<xdr:row>(\d+)", parts["xl/drawings/drawing1.xml"])[0] == b"4"


def test_shared_formula_survives_dropping_its_first_row(rich_workbook_path):
    path = rich_workbook_path
    replace_in_sheet(path, rb"<f>A2\*2", b'<f t="shared" ref="C2:C7" si="0">A2*2')
    replace_in_sheet(path, rb"<f>A\d\*2</f>", b'<f t="shared" si="0"/>')
    sheet = openpyxl.load_workbook(run_apply(path, write_review(path, {0: "drop"}))).active
    assert [cell.value for cell in sheet["C"][1:]] == [f"=A{row}*2" for row in range(2, 7)]


def test_label_from_a_formula_is_copied_as_its_value(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["x", "label", "y"])
        sheet.write_column("A2", [1, 2, 3, 4])
        sheet.write_column("C2", [5, 6, 7, 8])
        for row, label in enumerate(["low", "low", "high"], 2):
            sheet.write_formula(f"B{row}", f'=IF(A{row}>2,"high","low")', value=label)
    output = openpyxl.load_workbook(run_apply(path, write_review(path, {0: "high", 3: "low"})))
    rows = list(output.active.values)
    assert [rows[1], rows[4]] == [(1, "high", 5), (4, "low", 8)]
    assert rows[2][1] == '=IF(A3>2,"high","low")'


def test_cells_without_addresses_are_edited(tmp_path, workbook):
    workbook.save(path := tmp_path / "a.xlsx")
    replace_in_sheet(path, rb' r="\w+"', b"")
    output = openpyxl.load_workbook(run_apply(path, write_review(path, {0: "drop", 1: "7"})))
    assert list(output.active.values)[:3] == [("x", "label"), (2.5, 7), (3.5, 7)]


def test_edit_that_would_lose_data_is_rejected(tmp_path, workbook):
    workbook["notes"]["A2"] = "=Sheet!A2+1"
    workbook.active.merge_cells("A4:A5")
    workbook.save(path := tmp_path / "a.xlsx")
    with pytest.raises(SystemExit, match="notes!A2 refers to Sheet!A2 in a dropped row"):
        run_apply(path, write_review(path, {0: "drop"}))
    with pytest.raises(SystemExit, match="row 4, which is part of merged cells in A4:A5"):
        run_apply(path, write_review(path, {2: "drop"}))
    assert {file.name for file in tmp_path.iterdir()} == {"a.xlsx", "issues.csv"}


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("SUM(A1:B9,$C$5,4:9,D:D)", "SUM(A1:B7,$C$3,2:7,D:D)"),
        ("A3:A1048576", "A2:A1048576"),
        ("A5:INDEX(A:A,9)", "A3:INDEX(A:A,9)"),
        ('LOG10(A5)&"A5"&1E5', 'LOG10(A3)&"A5"&1E5'),
        ("DATA!A5+other!A5+'Q5 x'!A5+[1]data!A5", "DATA!A3+other!A5+'Q5 x'!A5+[1]data!A5"),
        ("Table5[[#This Row],[Q5]]+rate_A5", "Table5[[#This Row],[Q5]]+rate_A5"),
    ],
)
def test_shift_formula(formula, expected):
    assert RowDeletion("data", [2, 3]).shift_formula(formula, "data", "A1") == expected
