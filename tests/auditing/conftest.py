import pytest

from ddbias_llm import audit
from tests.auditing.sheets import OPTIONS, table


@pytest.fixture(scope="session")
def sheet():
    return table()


@pytest.fixture(scope="session")
def result(sheet):
    return audit(sheet, **OPTIONS)
