"""A report as each browser prints it."""

import unicodedata

from pypdf import PdfReader

from ddbias_llm import audit
from tests.report import test_audit_page

pytestmark = test_audit_page.pytestmark

A4_POINTS = 595  # its width


def letters(text):
    """Drop the spaces and marks, and undo the ligatures, that a PDF's text may have."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def test_the_closed_sections_and_a_whole_quoted_text_are_printed(browser, tmp_path):
    table = test_audit_page.sheet(["north", "south"], rows=60, labels=30)
    whole = " ".join(f"word{number}" for number in range(150))
    table.loc[7, ["text", "judge", "label"]] = whole, 4.5, 2
    result = audit(table, scale=(1, 5), system="system")
    result.save_report(tmp_path / "audit.html")
    with browser.new_page() as tab:
        tab.goto((tmp_path / "audit.html").as_uri())
        assert "word149" not in tab.inner_text("body")
        closed = tab.locator("details.section:not([open]) .about").all_text_contents()
        unit = "in" if browser.browser_type.name == "firefox" else "cm"  # Firefox takes Playwright's inches for cm.
        tab.pdf(path=tmp_path / "audit.pdf", width=f"21{unit}", height=f"29.7{unit}")
    pages = PdfReader(tmp_path / "audit.pdf").pages
    assert abs(pages[0].mediabox.width - A4_POINTS) < 2
    printed = letters("".join(page.extract_text() for page in pages))
    assert closed
    for text in (result.summary[0], *whole.split(), *closed):  # A page may end within the long text.
        assert letters(text) in printed
