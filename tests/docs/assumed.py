"""The small models, files and variables that the manual's examples take for granted.

Each example starts afresh, and gets those that it mentions. One that mentions a new name needs an entry here.
"""

import re
import shutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
import torch
from sklearn.model_selection import cross_val_score
from transformers import AutoModelForSequenceClassification

import ddbias_llm
from ddbias_llm import DDbiasPipeline, audit
from ddbias_llm.cli.demo import TICKETS
from tests import tiny
from tests.docs.pages import ROOT

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "M")
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2",)
HEADS = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2")
FIXTURES = ROOT / "tests" / "fixtures"
QUESTIONS = 40


def save_model(folder):
    """Save a tiny Llama that writes a digit from 1 to 5 and then stops, so that its replies can be read.

    The first coordinate of its embeddings says whether a token is such a digit. All other weights are random.
    """
    model, tokenizer = tiny.model(num_hidden_layers=2, tie_word_embeddings=False), tiny.tokenizer(chat=tiny.CHAT)
    digits = tokenizer.convert_tokens_to_ids(list("12345"))
    with torch.no_grad():
        embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        embeddings[:, 0], embeddings[digits, 0] = 10, -10
        head[:, 0], head[digits, 0], head[tokenizer.eos_token_id, 0] = 0, 3, -3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for part in (AutoModelForSequenceClassification.from_config(model.config), tokenizer):
        part.save_pretrained(folder / "head")
    return folder


def lay_out(model):
    """Make the working folder like a clone. A folder of a Hub model's name is loaded in that model's place."""
    links = {name: ROOT / name for name in ("ddbias_llm", "recipes")}
    links |= dict.fromkeys(MODELS, model) | dict.fromkeys(ENCODERS, next(FIXTURES.glob("*/encoder")))
    links |= dict.fromkeys(HEADS, model / "head")
    for name, target in links.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)


def stars(values):
    return np.clip(np.round(values), 1, 5)


def reviews(start, stop):
    """Return reviews with labels, a judge's scores, places and aspect scores."""
    rng, rows = np.random.default_rng(start), np.arange(start, stop)
    labels = np.take(tiny.LABELS, rows, mode="wrap")
    texts = [f"{tiny.TEXTS[row % len(tiny.TEXTS)][:40]} (visit {row})" for row in rows]
    table = pd.DataFrame({"text": texts, "label": labels, "judge": stars(rng.normal(labels + 0.5, 0.5))})
    numbers = {name: rng.normal(size=len(rows)) for name in ("latitude", "longitude", "food", "service", "price")}
    return table.assign(city=np.where(rows % 2, "Leeds", "York"), **numbers)


CLEAN, NEW, POOL = reviews(0, 20), reviews(20, 26).drop(columns="label"), reviews(10, 100)


def answers(systems=("v2", "v3")):
    """Return judged answers, in which the systems are close. Each column is there under every name that pages use."""
    rng, count = np.random.default_rng(0), QUESTIONS * len(systems)
    question, system = np.tile(np.arange(QUESTIONS), len(systems)), np.repeat(systems, QUESTIONS)
    truth, length = rng.uniform(1, 5, count), rng.integers(1, 12, count)
    judges = ("judge", "second_judge", "gpt", "claude", "llama", "judge_coherence", "judge_relevance")
    texts = [f"{name} on {n}:{' quite so' * words}" for name, n, words in zip(system, question, length, strict=True)]
    questions = [f"Question {n}?" for n in question]
    return pd.DataFrame(
        {
            **dict.fromkeys(["text", "answer"], texts),
            **dict.fromkeys(["context", "question"], questions),
            **dict.fromkeys(["group", "task", "question_id"], question),
            **dict.fromkeys(["system", "model"], system),
            **{judge: stars(rng.normal(truth + length / 20, 0.5)) for judge in judges},
            "grade": stars(truth),
            "customer": np.where(question % 2, "shop", "bank"),
            "price": rng.uniform(5, 50, count),
            "is_long": length > 6,
        }
    )


def labelled(two_valued=False):
    """Return those answers with labels on half of them, from three raters."""
    table, rng = answers(), np.random.default_rng(1)
    if two_valued:
        table[["judge", "grade"]] = (table[["judge", "grade"]] > 3).astype(int)
    labels = table["grade"].where(rng.permutation(len(table)) % 2 == 0)
    table["annotator"] = rng.choice(["ann", "bob", "cy"], len(table))
    return table.assign(**dict.fromkeys(["label", "human", "label_coherence", "label_relevance"], labels))


def votes():
    rng, count = np.random.default_rng(0), 90
    first = rng.integers(3, size=count)
    second = (first + rng.integers(1, 3, count)) % 3
    judge, label = rng.normal(second - first, 1.5, (2, count)) > 0
    table = pd.DataFrame({"system_a": [f"v{n}" for n in first], "system_b": [f"v{n}" for n in second]})
    return table.assign(judge=judge.astype(int), label=np.where(np.arange(count) % 2, label, np.nan))


TOPICS = ("billing", "bug", "other")


def tickets():
    """Return answers that a judge has put into classes, with labels on half of them."""
    table = labelled()[["text", "system", "customer", "price", "judge", "label"]]
    return table.assign(**{name: (table[name] % 3).map(dict(enumerate(TOPICS))) for name in ("judge", "label")})


def topics():
    table = pd.read_csv(TICKETS)
    return table.assign(judge=table["label"].where(table.index % 3 > 0, "bug"), customer=table["split"])


@cache
def audited_classes():
    return audit(tickets(), classes=TOPICS, by="customer")


def ask_people(texts, values=(1, 2, 3, 4, 5)):
    """Return labels that hang on the texts alone, so that every rater gives a text the same one."""
    return [values[len(text) % len(values)] for text in texts]


def variables(block, server_url):
    """Return a function for each name that a block of Python may use without defining it."""
    on_scores = {"model": None, "scale": (1, 5)}
    with_model = {"model": MODELS[0], "template": tiny.TEMPLATE, "scale": (1, 5)}
    two_valued = block.page == "scorecard" and "scale=(1, 5)" not in block.code

    def pipe():
        if "confounded=" in block.code or ".predict(texts)" in block.code:
            return DDbiasPipeline(**with_model).fit(CLEAN["text"], CLEAN["label"])
        return DDbiasPipeline(**on_scores).fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"])

    values = {
        **{name: getattr(ddbias_llm, name) for name in ddbias_llm.__all__},
        **{"sklearn": sklearn, "cross_val_score": cross_val_score, "dataclass": dataclass},
        **{"model": MODELS[0], "template": tiny.TEMPLATE, "url": server_url, "ask_people": ask_people},
        **{"answers": CLEAN["text"], "grades": CLEAN["label"], "judge_scores": CLEAN["judge"]},
        **{"clean_texts": CLEAN["text"], "clean_labels": CLEAN["label"], "cities": CLEAN["city"]},
        "clean": list(zip(CLEAN["text"][:5], CLEAN["label"][:5], strict=True)),
        **{"new_answers": NEW["text"], "new_scores": NEW["judge"]},
        **{"texts": POOL["text"][10:40], "labels": POOL["label"][10:40], "scores": POOL["judge"][10:40]},
        **{"features": POOL[["food", "service"]], "proxy": POOL["city"]},
    }
    return {name: lambda value=value: value for name, value in values.items()} | {
        "pipe": pipe,
        "graded": answers,
        "new": lambda: answers()[:4].assign(answer="A new answer."),
        "table": answers if "draw_labels" in block.code else lambda: labelled(two_valued),
        "later_table": lambda: answers().assign(text=lambda table: table["text"] + " later"),
        "votes": votes,
        "tickets": tickets,
        "labelled": lambda: topics()[:20],
        "incoming": lambda: topics()[20:26],
        "classes": lambda: sorted(set(topics()["label"])),
        "result": lambda: audited(two_valued),
    }


@cache
def audited(two_valued):
    return audit(labelled(two_valued), scale=(0, 1) if two_valued else (1, 5), system="system", group="task")


def inner_class(name):
    """Return the package's class of this name, for the page on development, whose examples leave out their imports."""
    for path in sorted((ROOT / "ddbias_llm").rglob("*.py")):
        if re.search(rf"^class {name}\b", path.read_text(encoding="utf-8"), re.MULTILINE):
            return getattr(import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)), name)
    raise NameError(f"The package has no class {name}.")


def files(block, ddbias):
    """Return, for each file that a block may read, a function that writes it to a path."""

    def table(make):
        return lambda path: write(make(), path)

    def sheet(*systems):
        rows = answers(systems)[["text", "context", "group", "system", "judge", "customer"]]
        if block.page == "criteria":
            return rows.join(answers(systems).filter(like="judge_")).assign(label_coherence=None, label_relevance=None)
        return rows

    def filled(source, **columns):
        def draw(path):
            ddbias("label", source, "-k", 24, "--output", path.name, "--scale", 1, 5)
            write(read(path).assign(**columns), path)

        return draw

    def by_two_people(path):
        filled("judged.csv")(path)
        if "--label-column ann" in block.code:
            write(read(path).eval("ann = label").eval("bob = label"), path)

    first_pass = ["--score-column", "judge"] if block.page == "serving" else ["--model", MODELS[0]]
    return {
        **dict.fromkeys(["clean.csv", "graded.csv"], table(lambda: CLEAN)),
        **dict.fromkeys(["new.csv", "big.csv"], table(lambda: NEW)),
        "test.csv": table(lambda: POOL[-6:]),
        "all.csv": table(lambda: POOL),
        "judged.csv": table(lambda: sheet("v2", "v3")),
        "reviews": write_folder,
        "votes.csv": table(votes),
        "labelled.csv": table(lambda: tickets().dropna()),
        "coded.csv": table(lambda: tickets().drop(columns="label")),
        "todo.xlsx": by_two_people,
        **dict.fromkeys(["ann.xlsx", "bob.xlsx"], filled("judged.csv")),
        "export.csv": filled("judged.csv", annotator=["ann", "bob"] * 12),
        "rubric.txt": lambda path: path.write_text("5 is helpful, and 1 is not.\n"),
        "logs": write_inspect_logs,
        "run.json": write_deepeval_log,
        "fit": lambda _: save_fit(ddbias, *first_pass),
    }


def save_fit(ddbias, *first_pass):
    write(CLEAN, Path("fitted.csv"))
    ddbias("fit", "--clean", "fitted.csv", *first_pass, "--scale", 1, 5, "--save", "fit")


def write(table, path):
    (table.to_excel if path.suffix == ".xlsx" else table.to_csv)(path, index=False)


def write_folder(folder):
    folder.mkdir()
    for name in ("a.parquet", "b.parquet"):
        NEW.to_parquet(folder / name)


def read(path):
    return pd.read_excel(path) if path.suffix == ".xlsx" else pd.read_csv(path)


def fill_in(path, values):
    """Do what people do with a blind sheet: give a label in each empty column but that of the notes."""
    sheet = read(path)
    for name in sheet.columns.drop("notes"):
        if sheet[name].isna().all():
            sheet[name] = ask_people(sheet["text"], values)
    write(sheet, path)


def write_inspect_logs(folder):
    """Copy the real logs of one model with two prompts."""
    folder.mkdir()
    for prompt in ("v1", "v2"):
        shutil.copy(FIXTURES / "logs" / f"inspect-sums-{prompt}.eval", folder)


def write_deepeval_log(path):
    log = (FIXTURES / "logs" / "deepeval-terse.json").read_text(encoding="utf-8")
    path.write_text(log.replace("Correctness [GEval]", "Faithfulness"), encoding="utf-8")
