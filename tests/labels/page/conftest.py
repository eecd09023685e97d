import pytest


@pytest.fixture
def page(browser):
    with browser.new_page() as tab:
        problems = []
        tab.on("pageerror", lambda error: problems.append(error))
        yield tab
        assert not problems
