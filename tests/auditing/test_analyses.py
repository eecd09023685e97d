"""A new analysis is a function with a typed result, a line in `ANALYSES`, and a property of `Audit`."""

from dataclasses import FrozenInstanceError, dataclass

import pandas as pd
import pytest

from ddbias_llm import Audit, audit
from ddbias_llm.auditing import analyses, result
from ddbias_llm.auditing.scored import Result
from ddbias_llm.findings import Finding
from tests.auditing.sheets import OPTIONS, table


@dataclass(frozen=True, kw_only=True)
class LabelCounts(Result):
    table: pd.DataFrame


def count_labels(rows, settings):
    counts = pd.DataFrame({"labels": rows.count_by_system(rows.labelled)}, pd.Index(rows.system_names, name="system"))
    return LabelCounts(table=counts, remarks=[Finding.of("few labels", count=1234, enough=5678)])


def test_a_new_analysis_is_printed_and_becomes_a_field_of_the_json(monkeypatch):
    monkeypatch.setattr(analyses, "ANALYSES", [*analyses.ANALYSES, count_labels])
    monkeypatch.setattr(Audit, "counts", property(lambda self: self._results.of(count_labels).table), raising=False)
    monkeypatch.setattr(result, "JSON_FIELDS", (*result.JSON_FIELDS, "counts"))

    found = audit(table(90), **OPTIONS)
    assert found.counts["labels"].to_dict() == found.means["labelled"].to_dict()
    assert {record["system"] for record in found.to_dict()["counts"]} == set(found.means.index)
    assert "5678" in str(found).replace(",", "")
    with pytest.raises(FrozenInstanceError):
        found._results.of(count_labels).table = None


def test_the_json_has_every_property_but_the_rows():
    found = audit(table(90), **OPTIONS)
    properties = {name for name in vars(Audit) if not name.startswith("_") and not callable(getattr(Audit, name))}
    assert set(found.to_dict()) == properties - {"rows"} | {"level", "labels"}
