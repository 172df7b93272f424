"""The HTML report, in Chromium."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

import lampwork as lw

pytestmark = pytest.mark.usefixtures("own_folder")

MARKUP = "</pre></script><img src=x onerror=document.title='taken'>"
SCRIPT = f"""
import torch

def model(x, weight):
    hidden = torch.softmax(x @ weight, -1).sin() @ weight  # {MARKUP}
    print(end="")
    return torch.linalg.cross(hidden[:, :3], hidden[:, 3:6]).lgamma() + torch.linalg.svdvals(hidden).sum()
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def opened(browser):
    """Fails the test if the page asks for anything, or has an error."""
    page, faults = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("request", lambda request: request.url.endswith("report.html") or faults.append(request.url))
    page.on("console", faults.append)
    page.on("pageerror", faults.append)

    def open_report(report, times=None):
        report.save_html("report.html", times)
        page.goto(Path("report.html").absolute().as_uri())
        return page

    yield open_report
    page.close()
    assert faults == []


def test_every_part_is_there_and_text_stays_text(opened):
    Path("<b>model.py").write_text(SCRIPT)
    model = runpy.run_path("<b>model.py")["model"]
    model.__name__ = MARKUP
    fast, weight = lw.compile(model), torch.randn(16, 16)
    fast(torch.randn(4, 16), weight)
    times = lw.time_kernels(lambda: fast(torch.randn(6, 16), weight), repeats=1)
    page = opened(lw.explain(fast), times)

    assert (page.inner_text("h1"), page.locator("img").count()) == (MARKUP, 0)
    assert "tracing" in page.inner_text("#time")
    assert all(text in page.inner_text("#breaks") for text in ("<b>model.py:6", "print", "is_compiling"))
    assert all(text in page.inner_text("#recompiles") for text in ("<b>model.py:5", "changed from", "dynamic"))
    assert page.locator("#misses .cause").count() > 0
    assert all(text in page.inner_text("#fallbacks") for text in ("svd", "<b>model.py:7"))
    assert page.locator("#roofline circle").count() > 0

    program = page.locator(".program").first
    program.locator(".source pre", has_text=MARKUP).click()
    for view, text in ((".ir", "matmul"), (".c", "matmul"), (".graph", "softmax")):
        assert text in "".join(program.locator(f"{view} .chosen").all_text_contents()).lower()
    assert program.locator(".memory .chosen").count() > 0


def test_a_click_finds_its_line_among_2000_nodes(opened):
    lines = [f"    x = (x * {number + 2} + 1).softmax(-1)" for number in range(170)]
    Path("long.py").write_text("\n".join(["def model(x):", *lines, "    return x.erf()"]))
    fast = lw.compile(runpy.run_path("long.py")["model"])
    fast(torch.randn(2, 8))
    page = opened(lw.explain(fast))

    assert page.locator(".ir pre").count() >= 2000
    page.locator(".source pre", has_text="erf").click()
    found, view = page.locator(".ir .chosen").first.bounding_box(), page.locator(".ir").bounding_box()
    assert "erf" in page.locator(".ir .chosen").first.text_content()
    assert view["y"] <= found["y"] <= view["y"] + view["height"]
