"""Every exported name is in the reference, with an example. pytest runs those examples as doctests."""

import doctest
import inspect
import re

import pytest

import ddbias_llm
import synthetic
from tests.docs.pages import PAGES, free_names

EXPORTED = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (ddbias_llm, synthetic)
    for name in package.__all__
}


@pytest.mark.parametrize("name", EXPORTED)
def test_it_has_an_example_that_can_be_copied_and_is_not_skipped(name):
    examples = doctest.DocTestParser().get_examples(EXPORTED[name].__doc__)
    assert any(example.want for example in examples)
    assert not any(example.options.get(doctest.SKIP) for example in examples)
    assert not free_names("".join(example.source for example in examples))


@pytest.mark.parametrize("name", EXPORTED)
def test_it_is_in_the_reference(name):
    assert any(f"::: {name}\n" in page for page in PAGES.values())


@pytest.mark.parametrize("name", ["BatchPredictor", "DDbiasPipeline", "ServedModel", "audit", "draw_labels"])
def test_each_argument_has_an_entry_of_its_own(name):
    """Where several share an entry, the reference shows the first one's type and default for all of them."""
    exported = getattr(ddbias_llm, name)
    entries = re.findall(r"^\**(\w+)\n    \S", inspect.getdoc(exported), re.MULTILINE)
    assert set(inspect.signature(exported).parameters) <= set(entries)
