"""Applies `Edits` to one sheet of a workbook. ECMA-376, part 1, defines the elements."""

from copy import deepcopy
from pathlib import Path

from openpyxl.formula.translate import Translator
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries

from fastbdr.audit.tables.base import Edits
from fastbdr.audit.tables.xlsx.package import Element, Package, get_tag
from fastbdr.audit.tables.xlsx.references import RowDeletion
from fastbdr.errors import InputError

_FORMULA_TAGS = ("f", "formula", "formula1", "formula2", "definedName")
_TEXT_TYPES = ("s", "str", "inlineStr")
_BEFORE_CALCULATION_TAGS = ("sheets", "functionGroups", "externalReferences", "definedNames")


def write_edited_workbook(path: Path, output_path: Path, sheet_name: str, edits: Edits) -> None:
    """Write a copy of the workbook with new labels, and without the dropped rows.

    Raises:
        InputError: An edit would break a formula, or split merged cells.
    """
    package = Package(path)
    if edits.source_rows or edits.dropped_rows:
        sheet = package.get_root(package.sheet_parts[sheet_name])
        _make_cells_explicit(sheet)
        _check_blocks(sheet, edits)
        _copy_labels(sheet, edits)
        if edits.dropped_rows:
            _delete_rows(package, RowDeletion(sheet_name, edits.dropped_rows))
        _request_recalculation(package)
    package.write(output_path)


def _make_cells_explicit(sheet: Element) -> None:
    """Give each row and cell its optional address, and each cell its own copy of a formula."""
    row_number = 0
    for row in sheet.iterfind("{*}sheetData/{*}row"):
        row_number, column = int(row.get("r", row_number + 1)), 0
        row.set("r", str(row_number))
        if not all("r" in cell.attrib for cell in row):
            for cell in row.iterfind("{*}c"):
                column = _get_column(cell) if "r" in cell.attrib else column + 1
                cell.set("r", f"{get_column_letter(column)}{row_number}")
    shared = sheet.findall("{*}sheetData/{*}row/{*}c/{*}f[@t='shared']")
    translators = {
        formula.get("si"): Translator(f"={formula.text}", formula.getparent().get("r"))
        for formula in shared
        if formula.text
    }
    for formula in shared:
        translator = translators[formula.get("si")]
        formula.text = translator.translate_formula(formula.getparent().get("r"))[1:]
        for name in "t", "si", "ref":
            formula.attrib.pop(name, None)


def _check_blocks(sheet: Element, edits: Edits) -> None:
    """Reject an edit of a part of merged cells or of an array formula, as Excel does."""
    for block in sheet.iter("{*}mergeCell", "{*}f"):
        if ":" not in (reference := block.get("ref", "")):
            continue
        first_column, first_row, last_column, last_row = range_boundaries(reference)
        edited_rows = set(edits.dropped_rows) if first_row < last_row else set()
        if first_column <= edits.label_column + 1 <= last_column:
            edited_rows.update(edits.source_rows)
        if rows := [row for row in edited_rows if first_row <= row <= last_row]:
            kind = "an array formula" if get_tag(block) == "f" else "merged cells"
            raise InputError(
                f"cannot edit row {min(rows)}, which is part of {kind} in {reference}; separate "
                "those cells in the workbook, and audit it again"
            )


def _copy_labels(sheet: Element, edits: Edits) -> None:
    rows = {int(row.get("r")): row for row in sheet.iterfind("{*}sheetData/{*}row")}
    column = edits.label_column + 1

    def find_label_cell(row_number: int) -> Element:
        return rows[row_number].find(f"{{*}}c[@r='{get_column_letter(column)}{row_number}']")

    labels = {row: deepcopy(find_label_cell(source)) for row, source in edits.source_rows.items()}
    for row_number, label in labels.items():
        row, cell = rows[row_number], find_label_cell(row_number)
        label[:] = [child for child in label if get_tag(child) != "f"]  # the value alone
        label.attrib.pop("cm", None)  # metadata of a dynamic array formula
        label.set("r", f"{get_column_letter(column)}{row_number}")
        if cell is None:
            row.attrib.pop("spans", None)  # a hint of the occupied columns
            row.insert(sum(_get_column(other) < column for other in row.iterfind("{*}c")), label)
            continue
        if label.get("t") in _TEXT_TYPES:  # a number or a date needs the format of its class
            label.set("s", cell.get("s", "0"))
        row.replace(cell, label)


def _delete_rows(package: Package, deletion: RowDeletion) -> None:
    sheet_part = package.sheet_parts[deletion.sheet_name]
    rows = package.get_root(sheet_part).findall("{*}sheetData/{*}row")
    for row in rows:
        if deletion.count_deleted(int(row.get("r")), int(row.get("r"))):
            row.getparent().remove(row)

    # Tables, comments and drawings are parts of their own, which the sheet links to.
    own_parts = {sheet_part, *package.get_related_parts(sheet_part).values()}
    sheet_names = {part: name for name, part in package.sheet_parts.items()}
    for part in package.list_xml_parts():
        if part in sheet_names:
            _make_cells_explicit(package.get_root(part))
        _shift_formulas(package.get_root(part), deletion, sheet_names.get(part))
        if part in own_parts:
            _shift_ranges(package.get_root(part), deletion)

    for row in rows:
        number = deletion.shift_row(int(row.get("r")))
        row.set("r", str(number))
        for cell in row.iterfind("{*}c"):
            cell.set("r", f"{cell.get('r').rstrip('0123456789')}{number}")


def _shift_formulas(root: Element, deletion: RowDeletion, sheet_name: str | None) -> None:
    """Adjust the formulas of cells, rules, names and charts, links, and pivot tables' sources."""
    for element in root.iter(*(f"{{*}}{tag}" for tag in _FORMULA_TAGS)):
        if element.text:
            parent, owner = element.getparent(), element.get("name")
            if get_tag(parent) == "c":
                owner = f"{sheet_name}!{parent.get('r')}"
            element.text = deletion.shift_formula(element.text, sheet_name, owner)
    for link in root.iterfind("{*}hyperlinks/{*}hyperlink[@location]"):
        link.set("location", deletion.shift_formula(link.get("location"), sheet_name, None))
    for source in root.iterfind("{*}cacheSource/{*}worksheetSource[@ref]"):
        source.set("ref", deletion.shift_formula(source.get("ref"), source.get("sheet"), None))


def _shift_ranges(root: Element, deletion: RowDeletion) -> None:
    """Move whatever is attached to cells of the edited sheet, or remove it with its rows."""

    def shift_list(references: str) -> str:
        return " ".join(filter(None, map(deletion.shift_range, references.split())))

    for attribute in root.xpath("//@ref | //*[local-name() != 'selection']/@sqref"):
        attribute.getparent().set(attribute.attrname, shifted := shift_list(attribute))
        if not shifted:
            _remove_element(attribute.getparent())
    for element in root.findall(".//{*}sqref"):
        element.text = shift_list(element.text)
        if not element.text:
            _remove_element(element.getparent())
    for element in list(root.iter("{*}row", "{*}Row")):  # the anchors of drawings and of comments
        if get_tag(element.getparent()) != "sheetData":
            row = int(element.text) + 1
            element.text = str(deletion.shift_row(row) - 1)
            if get_tag(element) == "Row" and deletion.count_deleted(row, row):
                _remove_element(element.getparent().getparent())


def _remove_element(element: Element) -> None:
    """Remove `element`, and the lists that it leaves empty, which Excel would reject."""
    if (parent := element.getparent()) is None:
        return
    parent.remove(element)
    if "count" in parent.attrib:
        parent.set("count", str(len(parent)))
    if not len(parent) and get_tag(parent) != "commentList":
        _remove_element(parent)


def _request_recalculation(package: Package) -> None:
    """Have a spreadsheet recompute the formulas' stored values, and their order of evaluation."""
    package.remove_related_parts(package.workbook_part, "/calcChain")
    workbook = package.get_root(package.workbook_part)
    if (settings := workbook.find("{*}calcPr")) is None:
        previous = [child for child in workbook if get_tag(child) in _BEFORE_CALCULATION_TAGS][-1]
        settings = workbook.makeelement(workbook.tag.removesuffix("workbook") + "calcPr")
        previous.addnext(settings)
    settings.set("fullCalcOnLoad", "1")


def _get_column(cell: Element) -> int:
    return int(coordinate_to_tuple(cell.get("r"))[1])
