"""The manual's examples run, and its links resolve."""

import re
import subprocess
import sys

import pytest

import fastbdr
from tests.multiprocess import ROOT, run_on_two_ranks

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def find_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if find_examples(page)])
def test_page_examples_run(name, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(find_examples(PAGES[name])), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_two_rank_example_finds_wrong_labels(capfd):
    run_on_two_ranks(ROOT / "examples/two_ranks.py")
    assert int(re.search(r"with (\d+) of the 100", capfd.readouterr().out)[1]) > 85


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}


def test_api_reference_lists_every_export():
    names = re.findall(r":: fastbdr\.(\w+)$", (ROOT / "docs/api.rst").read_text("utf-8"), re.M)
    assert set(names) == set(fastbdr.__all__) - {"__version__"}
