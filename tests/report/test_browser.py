"""The page in Chromium, offline."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

MARKUP = "<b id=x>&amp;</b><script>document.title=1</script>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def open_page(browser, make_bdr, images, tmp_path):
    def open_report(classes=4, width=1200, samples=images):
        bdr, logits, labels = make_bdr(
            classes=classes, data=samples, step_count=3, ids=[MARKUP] * 200
        )
        path, names = tmp_path / "report.html", [MARKUP, "W" * 60, *map(str, range(2, classes))]
        bdr.report(path, title=MARKUP, classes=names, test=(logits, labels), test_images=images)
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        page.on("console", lambda message: errors.append(message.text))
        page.on("requestfailed", lambda request: errors.append(request.url))
        page.goto(path.as_uri())
        return page

    errors = []
    yield open_report
    assert errors == []


@pytest.mark.parametrize(("classes", "width"), [(4, 1200), (4, 360), (100, 1200)])
def test_page_fits_viewport(open_page, classes, width):
    page = open_page(classes, width)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [16] * 60
    shapes = page.locator(".bars.removed, .line")
    assert shapes.count() == 3 + 6
    assert all(shape.bounding_box()["width"] > 100 for shape in shapes.all())
    assert page.locator("#test .confusion").bounding_box()["height"] > 100
    assert page.locator("#classes tbody tr").count() == classes


def test_markup_is_escaped(open_page):
    page = open_page()
    assert page.locator("#x, script").count() == 0
    assert page.title() == MARKUP
    assert page.locator("#suspects .id").first.inner_text() == MARKUP
    assert page.locator("#classes bdi").first.inner_text() == MARKUP


def test_wide_rows_stay_text_within_viewport(open_page):
    page = open_page(width=360, samples=[{f"{MARKUP}{i}": MARKUP for i in range(30)}] * 200)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#x, script").count() == 0
    assert page.locator("#suspects td").first.inner_text() == MARKUP


def test_embedded_csv_downloads(open_page):
    page = open_page()
    with page.expect_download() as download:
        page.get_by_text("as CSV").click()
    lines = download.value.path().read_text("utf-8-sig").splitlines()
    assert len(lines) == 1 + 200
    assert MARKUP in lines[1]
