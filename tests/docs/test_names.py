"""The commands, flags, arguments and attributes that the manual's prose and tables show in backticks all exist."""

import ast
import inspect
import re
from functools import cache

import pandas as pd
import pytest

import ddbias_llm
from ddbias_llm import DDbiasClassifier, DDbiasPipeline, audit, audit_criteria, select_unbiased
from tests.docs import assumed
from tests.docs.pages import PAGES, ROOT, blocks, prose, spans, tables
from tests.docs.terminal import commands, flags_of, is_flag, parser_of, program_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

USER_PAGES = [page for page in PAGES if page != "development"]
OUR_COMMAND = re.compile(r"(\./run )?(ddbias |python -m |python recipes/|accelerate launch .*\.py)")

# What a page shows of other tools, and the names in its own examples.
NOT_OURS = {
    "benchmarks": ["dev"],
    "classes": ["probability_NAME"],
    "criteria": ["NAME_prediction"],
    "deciding": ["v2", "v3"],
    **dict.fromkeys(["audits", "estimators"], ("help",)),
    "commands": ["--help", "ddbias predict --help", "python recipes/finetune_llama.py --help"],
    "files": ["--machine_rank", "--main_process_ip", "--num_machines"],
    "importing": ["edit_score", "human_NAME", "judge_NAME", "retrieval_context"],
    "fine-tuning": ["layer_replication"],
    "labelling": ["model_a=0,model_b=1,tie=0.5"],
    "paper": ["learn(x, y, queries)", 'datasets.load_dataset("yelp", "ror")'],
    "servers": ["--embeddings", "OLLAMA_CONTEXT_LENGTH"],
    "serving": ["Task(..., scorer=corrected(model_graded_qa()))"],
}
# The pages that show flags without their command.
COMMANDS_OF = {"formats": ["compare", "predict"]} | {page: ["predict"] for page in ("heads", "models", "proxies")}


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
    shown += [["ddbias", command] for command in COMMANDS_OF.get(page, [])]
    programs = [program for program in map(program_of, shown) if program[0]]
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


def test_a_table_of_arguments_gives_their_names_and_flags():
    known, flags = parameters(DDbiasPipeline, DDbiasPipeline.fit), flags_of("ddbias_llm.cli", ["fit"])
    rows = [row for header, rows in tables("correcting") if header[0] == "argument" for row in rows]
    assert rows
    for name, second, _ in rows:
        assert set(spans(name)) <= set(known) and set(filter(is_flag, spans(second))) <= flags
