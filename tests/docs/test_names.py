"""The commands, flags, arguments and attributes that the manual's prose and tables show in backticks all exist."""

import ast
import inspect
import re
from contextlib import suppress
from functools import cache

import pandas as pd
import pytest

import ddbias_llm
from ddbias_llm import DDbiasClassifier, DDbiasPipeline, ServedModel, audit, audit_criteria, select_unbiased
from tests.docs import assumed
from tests.docs.pages import PAGES, ROOT, blocks, prose, spans, tables
from tests.docs.terminal import commands, flags_of, is_flag, parser_of, program_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

USER_PAGES = [page for page in PAGES if page != "development"]
OUR_COMMAND = re.compile(r"(\./run )?(ddbias |python -m |python recipes/|accelerate launch .*\.py)")

# What a page shows of other tools, and the names in its own examples.
NOT_OURS = {
    "audit": ["terse"],
    "benchmarks": ["--kv-unified", "transformers"],
    "classes": ["probability_NAME"],
    "criteria": ["fluency", "judge_wit", "label_wit"],
    "deciding": ["v2", "v3"],
    "importing": ["customer", "edit_score", "human_NAME", "judge_NAME", "retrieval_context"],
    "models": [
        *("--embeddings", "--machine_rank", "--main_process_ip", "--models-dir", "--num_machines"),
        *("analysis", "thought"),
    ],
    "paper": ['task_type="SEQ_CLS"', 'datasets.load_dataset("yelp", "ror")'],
    "serving": ["Task(..., scorer=corrected(model_graded_qa()))"],
}

# The tables whose first column has attributes of one result, or columns or rows of one of its tables.
RESULT_TABLES = {
    ("arenas", "result"): lambda found: [found["arena"], found["arena"].means],
    ("audit", "result"): lambda found: [found["audit"]],
    ("class-audit", "result"): lambda found: [found["class audit"]],
    ("classes", "detail"): lambda found: [found["class details"]],
    ("classes", "evaluation"): lambda found: [found["class evaluation"]],
    ("correcting", "column"): lambda found: [found["details"]],
    ("correcting", "attribute, and key of `--json`"): lambda found: [found["evaluation"]],
    ("criteria", "on the result"): lambda found: [found["criteria"]],
    ("raters", "column of `raters`"): lambda found: [found["audit"].raters],
    ("scorecard", "measure"): lambda found: [found["verdicts"].scorecard],
}
# The tables whose first column has arguments of a call, and the command that has their flags.
ARGUMENT_TABLES = {
    ("audit", "argument"): ([audit], "audit"),
    ("correcting", "argument"): ([DDbiasPipeline, DDbiasPipeline.fit], "fit"),
    ("models", "option"): ([DDbiasPipeline], "predict"),
    ("models", "argument"): ([ServedModel], "predict"),
}


@pytest.fixture(scope="module")
def results():
    """One of each kind of result."""
    table, clean = assumed.labelled(), assumed.CLEAN
    pipe = DDbiasPipeline(None, scale=(1, 5)).fit(clean["text"], clean["label"], scores=clean["judge"])
    new = {"texts": assumed.NEW["text"], "scores": assumed.NEW["judge"]}
    found = audit(table, score=["judge", "gpt"], scale=(1, 5), system="system", context="context", rater="annotator")
    criteria = {name: (f"judge_{name}", f"label_{name}") for name in ("coherence", "relevance")}
    tickets = assumed.topics()
    classifier = DDbiasClassifier(None).fit(tickets["text"], tickets["label"], scores=tickets["judge"])
    with_an_empty_text = pipe.run(["Fine.", ""], scores=[3, 3])
    return {
        "pipe": pipe,
        "classifier": classifier,
        "class details": classifier.predict_details(tickets["text"], scores=tickets["judge"]),
        "class evaluation": classifier.evaluate(),
        "run": with_an_empty_text,
        "diagnostic": with_an_empty_text.diagnostics[0],
        "details": pipe.predict_details(new["texts"], scores=new["scores"], explain=True, flag_rows=True),
        "mean": pipe.estimate_mean(new["texts"], scores=new["scores"]),
        "evaluation": pipe.evaluate(by=clean["city"]),
        "audit": found,
        "class audit": assumed.audited_classes(),
        "shares": assumed.audited_classes().shares,
        "comparison": found.compare("v2", "v3"),
        "verdicts": assumed.audited(two_valued=True),
        "threshold": assumed.audited(two_valued=True).threshold(precision=0.9),
        "arena": audit(assumed.votes(), text=None, system=("system_a", "system_b"), scale=(0, 1)),
        "criteria": audit_criteria(table, criteria, scale=(1, 5), system="system"),
        "selection": select_unbiased(assumed.POOL[["food", "service"]], assumed.POOL["city"], k=10),
    }


def names_of(thing):
    if isinstance(thing, pd.DataFrame):
        return {*thing.columns, *thing.index.names}
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(*functions):
    return {name: about for call in functions for name, about in inspect.signature(call).parameters.items()}


def public_calls(results):
    """Return the exported functions and classes, and the results' methods, as lists by their name."""
    calls = {name: [getattr(ddbias_llm, name)] for name in ddbias_llm.__all__ if name != "InputError"}
    for result in results.values():
        if type(result) is not pd.DataFrame:
            for name, method in inspect.getmembers(type(result), inspect.isroutine):
                if str(getattr(method, "__module__", "")).startswith("ddbias_llm") and not name.startswith("_"):
                    calls.setdefault(name, []).append(method)
    return calls


@cache
def words_of_the_source():
    """Return the strings and the typed fields in the source, which is where values and the keys of files are."""
    words = set()
    for path in (
        path for folder in ("ddbias_llm", "benchmarks", "synthetic") for path in ROOT.glob(f"{folder}/**/*.py")
    ):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.add(node.value)
            elif isinstance(node, ast.ClassDef):
                words |= {line.target.id for line in node.body if isinstance(line, ast.AnnAssign)}
    return words


def own_spans(page):
    return [span for span in spans(prose(page)) if span not in NOT_OURS.get(page, [])]


def table_of(page, first_header):
    return next((header, rows) for header, rows in tables(page) if header[0] == first_header)


@pytest.mark.parametrize("page", PAGES)
def test_each_flag_belongs_to_a_command_of_its_page(page):
    ddbias = parser_of("ddbias_llm.cli", [])[0].commands
    shown = [command.words for block in blocks(page) if block.language == "sh" for command in commands(block.code)]
    for span in own_spans(page):
        span = f"ddbias {span}" if span.split(" ")[0] in ddbias else span
        if OUR_COMMAND.match(span):
            (command,) = commands(span)
            module, arguments = program_of(command.words)
            assert not set(filter(is_flag, arguments)) - flags_of(module, arguments), span
            shown.append(command.words)
    programs = [program for program in map(program_of, shown) if program[0]] or [("ddbias_llm.cli", ["audit"])]
    known = set().union(*(flags_of(*program) for program in programs))
    loose = [span.split() for span in own_spans(page) if span.startswith("-")]
    assert sorted({word for words in loose for word in words if is_flag(word)} - known) == []


@pytest.mark.parametrize("page", USER_PAGES)
def test_each_call_and_keyword_exists(page, results):
    calls = public_calls(results)
    every_call = [call for alike in calls.values() for call in alike]
    owners = {"ddbias_llm": ddbias_llm, "result": results["audit"], "result[name]": results["audit"], **results}
    for span in own_spans(page):
        if keyword := re.match(r"([a-z_]+)=", span):
            assert keyword[1] in parameters(*every_call), span
        if (member := re.match(r"(\w+|result\[name\])\.(\w+)", span)) and member[1] in owners:
            assert hasattr(owners[member[1]], member[2]), span
        if call := re.fullmatch(r"(?:\w+\.)?(\w+)\((.*)\)", span):
            assert call[1] in calls, span
            assert set(re.findall(r"(\w+)=", call[2])) <= set(parameters(*calls[call[1]])), span


@pytest.mark.parametrize("page", USER_PAGES)
def test_each_plain_name_exists(page, results):
    calls = public_calls(results)
    known = {*calls, *parameters(*(call for alike in calls.values() for call in alike)), *words_of_the_source()}
    known |= set(parser_of("ddbias_llm.cli", [])[0].commands).union(*map(names_of, results.values()))
    known |= (
        names_of(results["arena"].means) | names_of(results["audit"].raters) | names_of(results["verdicts"].scorecard)
    )
    names = {span for span in own_spans(page) if re.fullmatch(r"[a-z]\w+|[A-Z]+_[A-Z_0-9]+", span)}
    assert sorted(names - known) == []


@pytest.mark.parametrize("table", RESULT_TABLES, ids=": ".join)
def test_a_table_of_results_names_what_that_result_has(table, results):
    things = RESULT_TABLES[table](results)
    shown = [re.fullmatch(r"(\w+)(\(.*\))?", span) for row in table_of(*table)[1] for span in spans(row[0])]
    names = {name[1] for name in shown if name}
    assert names
    assert not {name for name in names if not any(hasattr(thing, name) or name in names_of(thing) for thing in things)}


@pytest.mark.parametrize("table", ARGUMENT_TABLES, ids=": ".join)
def test_a_table_of_arguments_gives_their_names_flags_and_defaults(table):
    functions, command = ARGUMENT_TABLES[table]
    known, flags = parameters(*functions), flags_of("ddbias_llm.cli", [command])
    header, rows = table_of(*table)
    for row in rows:
        cells, names = dict(zip(header, row, strict=True)), spans(row[0])
        assert names and set(names) <= set(known)
        # In a table without a column of flags, each argument has a flag of the same name.
        own_flags = spans(cells["flag"]) if "flag" in cells else [f"--{name.replace('_', '-')}" for name in names]
        assert set(own_flags) <= flags
        with suppress(SyntaxError, ValueError):  # A default that is given in words is not compared.
            assert ast.literal_eval(cells.get("default", "").strip("`")) == known[names[0]].default, names
