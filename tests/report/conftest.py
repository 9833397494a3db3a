import shutil

import pytest

from torchkeel.report.html import write_html


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import Error, sync_playwright

    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        except Error:
            pytest.skip("no Chromium: put it on PATH, or run `playwright install chromium`")
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some snapshots. An error or a request by the page fails the test."""
    path, faults = tmp_path / "report.html", []
    page = browser.new_page(offline=True, viewport={"width": 1300, "height": 700})
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def show(*snapshots):
        """Without snapshots, it opens the report.html that is there."""
        if snapshots:
            write_html(snapshots, path)
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready], body:has(#device[hidden])")
        return page

    yield show
    page.close()
    assert faults == []
