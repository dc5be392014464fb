"""An .xlsx or .xlsm file as a ZIP archive of XML parts, by the Open Packaging Conventions."""

import posixpath
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from lxml import etree

type Element = Any


class Package:
    """The parts of a workbook. A copy has the original bytes of every part that is unchanged.

    Attributes:
        workbook_part: The name of the part that lists the sheets.
        sheet_parts: The name of each sheet's part, by the sheet's name.
    """

    def __init__(self, path: Path) -> None:
        with ZipFile(path) as archive:
            self._contents = {name: archive.read(name) for name in archive.namelist()}
        self._roots: dict[str, Element] = {}
        (self.workbook_part,) = self.get_related_parts("", "/officeDocument").values()
        targets = self.get_related_parts(self.workbook_part)
        self.sheet_parts: dict[str, str] = {
            sheet.get("name"): targets[part_id]
            for sheet in self.get_root(self.workbook_part).iterfind("{*}sheets/{*}sheet")
            for part_id in sheet.xpath("@*[local-name() = 'id']")
            if part_id in targets
        }

    def list_xml_parts(self) -> list[str]:
        """Return the names of the parts that `get_root` can parse."""
        return [name for name in self._contents if name.endswith((".xml", ".vml"))]

    def get_root(self, part: str) -> Element:
        """Return the part's root element, whose changes `write` saves."""
        if part not in self._roots:
            self._roots[part] = self._parse(part)
        return self._roots[part]

    def get_related_parts(self, part: str, type_suffix: str = "") -> dict[str, str]:
        """Return the targets of the relationships of `part` whose type ends so, by their ids."""
        if (relationships_part := _get_relationships_part(part)) not in self._contents:
            return {}
        targets = {
            link.get("Id"): posixpath.join("/", posixpath.dirname(part), link.get("Target"))
            for link in self.get_root(relationships_part)
            if link.get("Type").endswith(type_suffix) and link.get("TargetMode") != "External"
        }
        return {id_: posixpath.normpath(target).lstrip("/") for id_, target in targets.items()}

    def remove_related_parts(self, part: str, type_suffix: str) -> None:
        """Remove the parts that `get_related_parts` returns, and every mention of them."""
        links = self.get_root(_get_relationships_part(part))
        content_types = self.get_root("[Content_Types].xml")
        for id_, target in self.get_related_parts(part, type_suffix).items():
            self._contents.pop(target, None)
            links[:] = [link for link in links if link.get("Id") != id_]
            content_types[:] = [e for e in content_types if e.get("PartName") != f"/{target}"]

    def write(self, path: Path) -> None:
        """Write the archive with the changed parts."""
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            for name, data in self._contents.items():
                if name in self._roots:
                    edited = _serialize(self._roots[name])
                    data = data if edited == _serialize(self._parse(name)) else edited
                archive.writestr(name, data)

    def _parse(self, part: str) -> Element:
        # Excel's VML drawings are not always well-formed.
        parser = etree.XMLParser(
            resolve_entities=False, remove_comments=True, recover=part.endswith(".vml")
        )
        return etree.fromstring(self._contents[part], parser)


def get_tag(element: Element) -> str:
    """Return the element's name without its namespace, which differs in strict workbooks."""
    return str(element.tag).rpartition("}")[2]


def _get_relationships_part(part: str) -> str:
    directory, name = posixpath.split(part)
    return posixpath.join(directory, "_rels", f"{name}.rels")


def _serialize(root: Element) -> bytes:
    return bytes(etree.tostring(root, encoding="UTF-8", standalone=True))
