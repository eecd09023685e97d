import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.allowed_warnings import allowing
from tests.evaluation.test_evaluation import fitted, judged

pytestmark = allowing("one group", "narrow labels")

HOSTILE = "<script>document.title = 'run'</script><img src=http://127.0.0.1:9/x> {{ 7 * 7 }} " + "w" * 150


@pytest.fixture
def report(tmp_path):
    texts, scores, labels = judged(60, 1.5, seed=1)
    groups = [HOSTILE, "plain", None] * 20
    evaluation = fitted(40, 1.5).evaluate([f"{text} {HOSTILE}" for text in texts], labels, scores=scores, by=groups)
    evaluation.save_report(tmp_path / "report.html")
    return tmp_path / "report.html"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(report):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for width in (360, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(report.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.title() == "DDbias report: helps"
        assert HOSTILE in page.inner_text("article")
        assert page.locator("script").count() == 0
        assert [chart.bounding_box()["height"] > 100 for chart in page.locator("svg.chart").all()] == [True] * 4
        assert page.locator("svg.chart").first.locator("circle").count() == 60
        assert {url for url in requests if not url.startswith("data:")} == {report.as_uri()}


@pytest.mark.parametrize(("n", "charts"), [(1, 2), (4, 2), (20, 4)])
def test_any_clean_set_gets_a_page(tmp_path, n, charts):
    fitted(n, 1).evaluate().save_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count('<svg class="chart"') == charts
