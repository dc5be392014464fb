"""Renders the HTML report, and the table that a notebook shows."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from fastbdr.report import sections, summary
from fastbdr.report.contents import ReportData, Table
from fastbdr.report.files import open_atomic


def write_page(
    path: str | os.PathLike[str],
    data: ReportData | None,
    title: str = "Training report",
    notes: Sequence[str] = (),
    tables: Sequence[Table] = (),
) -> None:
    """Write a self-contained HTML page, which loads no resource and runs no script.

    Args:
        path: The destination, which is replaced atomically.
        data: The results to show, or None for a page of `tables` alone.
        title: The page's title.
        notes: Sentences to show under the summary.
        tables: Tables to append to the page.
    """
    context = sections.build_context(data) if data else {}
    page = _render("page.html", data=data, title=title, notes=notes, tables=tables, **context)
    with open_atomic(path) as file:
        file.write(page)


def render_table(table: Table) -> str:
    """Return `table` as an unstyled HTML fragment."""
    return _render("table.html", table=table)


def _render(template_name: str, **context: Any) -> str:
    return str(_get_environment().get_template(template_name).render(context))


@cache
def _get_environment() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow to import

    environment = Environment(
        loader=PackageLoader("fastbdr.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(shorten=summary.shorten, grouped="{:,}".format)
    return environment
