import html
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from ddbias_llm import audit
from ddbias_llm.auditing.render.charts import MAX_POINTS
from tests.allowed_warnings import allowing
from tests.evaluation.test_report import HOSTILE
from tests.judged import texts

pytestmark = allowing(
    "few examples", "one group", "copies", "suspect label", "narrow labels", "unread", "no score", "few labels"
)

NAMES = ["$a$ <b>`c`", "通义千问 🚀", HOSTILE]


def sheet(names=NAMES, rows=150, labels=60, bias=1.0):
    """The judge overrates the first system by `bias`."""
    rng = np.random.default_rng(0)
    label, system = rng.uniform(1.5, 3.5, rows), np.resize(np.array(names, object), rows)
    judge = label + bias * (system == names[0]) + rng.normal(0, 0.15, rows)
    table = pd.DataFrame({"text": texts(rng, rows), "system": system, "judge": judge.clip(1, 5), "label": label})
    return table.assign(label=table["label"].head(labels))


def pairs():
    """The judge favours the second answer, the longer one and that of north."""
    rng, names = np.random.default_rng(0), np.array(["north", "south", "east"])
    first = rng.integers(0, 3, 200)
    table = pd.DataFrame({"a": texts(rng, 200), "b": texts(rng, 200), "system_a": names[first]})
    table["system_b"], label = names[(first + rng.integers(1, 3, 200)) % 3], rng.uniform(0.2, 0.6, 200)
    north = 1.0 * (table["system_b"] == "north") - (table["system_a"] == "north")
    longer = np.log(table["b"].str.len() / table["a"].str.len())
    judge = label + 0.15 + 0.1 * north + 0.1 * longer + rng.normal(0, 0.05, 200)
    return table.assign(judge=judge.clip(0, 1), label=pd.Series(label[:80]))


def hostile():
    table = sheet().assign(question=HOSTILE, second=lambda rows: rows["label"] + 0.4)
    table["text"] = HOSTILE + " " + table["text"]
    return audit(table, scale=(1, 5), system="system", context="question", label=["label", "second"])


def gaps():
    table = sheet(["scored", "also scored", "unlabelled", "unscored"])
    table.loc[table["system"].isin(["unlabelled", "unscored"]), "label"] = np.nan
    table.loc[table["system"] == "unscored", "judge"] = np.nan
    return audit(table, scale=(1, 5), system="system")


def percent():
    table = sheet(["old", "new"]).assign(price=np.arange(150) % 30 * 1000.0, tier=["free", "paid", "paid"] * 50)
    table["judge"] = 20 * table["judge"] - table["price"] / 1000 - 9 * (table["tier"] == "free") + 9
    table = table.assign(judge=table["judge"].clip(0, 100), label=20 * table["label"])
    return audit(table, scale=(0, 100), system="system", covariates=["price", "tier"])


def yes_or_no():
    table = sheet(["old", "new"])
    words = {name: (table[name] > 2.5).map({True: "yes", False: "no"}) for name in ("judge", "label")}
    return audit(table.assign(**words).mask(table.isna()), choices=["no", "yes"], system="system")


AUDITS = {
    "hostile": hostile,
    "gaps": gaps,
    "percent": percent,
    "yes or no": yes_or_no,
    "no systems": lambda: audit(sheet(bias=0), scale=(1, 5)),
    "fifty systems": lambda: audit(sheet([f"model-{n}" for n in range(50)], 500, 150), scale=(1, 5), system="system"),
    "pairs": lambda: audit(pairs(), text=("a", "b"), system=("system_a", "system_b"), scale=(0, 1)),
    "unnamed pairs": lambda: audit(pairs(), text=("a", "b"), scale=(0, 1)),
    "one label": lambda: audit(sheet(labels=1), scale=(1, 5), system="system"),
    "all labelled": lambda: audit(sheet(rows=30), scale=(1, 5), system="system"),
    "all alike": lambda: audit(sheet().assign(text="same", judge=3, label=[3, None] * 75), scale=(1, 5)),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("reports"), {name: make() for name, make in AUDITS.items()}
    for name, result in results.items():
        result.save_report(folder / f"{name}.html")
    return {name: (result, folder / f"{name}.html") for name, result in results.items()}


@pytest.fixture(scope="module")
def page():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def words(path):
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.mark.parametrize("name", AUDITS)
def test_any_audit_gets_its_answer_and_a_plot_for_each_bias(reports, name):
    result, path = reports[name]
    source = path.read_text(encoding="utf-8")
    assert all(sentence in words(path) for sentence in (*result.summary, *result.notes))
    assert source.count('class="scatter"') == result.biases["found"].sum()
    assert not re.search(r"\b(nan|None|inf)\b", source)
    assert all(0 <= float(place) <= 100 for place in re.findall(r' c?[xy][12]?="([^"]*)%"', source))


SPILLING = """[...document.querySelectorAll('body *')].filter(element => {
    const box = element.getBoundingClientRect(), cell = element.matches('th, td');
    return box.left < 0 || box.right > innerWidth || (cell && element.scrollWidth > element.clientWidth + 1);
}).map(element => element.outerHTML.slice(0, 100))"""


@pytest.mark.parametrize("name", ["hostile", "gaps", "percent", "yes or no", "fifty systems", "pairs"])
def test_nothing_spills_on_a_phone_a_desktop_or_paper(reports, page, name):
    page.goto(reports[name][1].as_uri())
    for media, width in [("screen", 340), ("print", 688), ("screen", 1280)]:  # A4 within its margins
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(SPILLING) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_users_text_stays_text_and_nothing_is_fetched(reports, page):
    requests, path = [], reports["hostile"][1]
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert page.locator("script, img").count() == 0
    assert requests == [path.as_uri()]
    shown = page.locator("#ranking bdi").all_inner_texts()
    assert {name[:60] for name in shown} == {name[:60] for name in NAMES}
    assert HOSTILE in page.locator("article q").first.inner_text()
    assert "Two raters of one row differ by 0.40" in page.inner_text("#method")


def test_the_marks_stand_at_their_values_on_the_axis(reports, page):
    result, path = reports["percent"]
    page.goto(path.as_uri())

    def places(selector, attribute):
        return [float(mark.get_attribute(attribute)[:-1]) for mark in page.locator(selector).all()]

    ticks = list(map(float, page.locator("#ranking text").all_text_contents()))
    value = np.polynomial.Polynomial.fit(places("#ranking text", "x"), ticks, 1)
    marks = {"judge": ("judge", "cx"), "mean": ("estimate", "cx"), "lower": ("range", "x1"), "upper": ("range", "x2")}
    for column, (kind, attribute) in marks.items():
        assert value(np.array(places(f"#ranking .{kind}", attribute))) == pytest.approx(result.means[column], abs=0.1)

    found = result.biases[result.biases["found"]]
    assert len(found) >= 3
    for number, effect in enumerate(found["effect"], 1):
        plot = f"figure:nth-child({number})"
        ticks = list(map(float, page.locator(f"{plot} text").all_text_contents()))
        value = np.polynomial.Polynomial.fit(places(f"{plot} text", "y"), ticks, 1)
        low, high = (value(places(f"{plot} .effect", end)[0]) for end in ("y1", "y2"))
        assert high - low == pytest.approx(effect, abs=0.2)


@pytest.mark.filterwarnings("ignore:Even with every row labelled")
@pytest.mark.parametrize(("name", "text"), [("fifty systems", "text"), ("pairs", "a")])
def test_the_command_draws_the_labels_that_are_needed(reports, ddbias, tmp_path, monkeypatch, name, text):
    result, path = reports[name]
    width, points, needed = re.search(r"Of which systems ([\d.]+)( points)? (\d+)", words(path)).groups()
    assert int(needed) == result.labels_needed(float(width) / (100 if points else 1))
    monkeypatch.chdir(tmp_path)
    result.rows.to_csv("sheet.csv", index=False)
    command = shlex.split(re.search(r"ddbias (label SHEET .* todo.xlsx)", words(path))[1])
    assert ddbias(*("sheet.csv" if part == "SHEET" else part for part in command))[0] == 0
    drawn = result.rows[result.rows[text].isin(pd.read_excel("todo.xlsx").to_numpy().ravel())]
    sides = list(drawn.filter(like="system"))
    wanted, given = (
        rows[sides].stack().value_counts() for rows in (result.rows.iloc[result.to_label(int(needed))], drawn)
    )
    assert given.sub(wanted, fill_value=0).min() >= 0


def test_the_rows_most_corrected_are_quoted_past_rows_without_a_score(reports):
    result, path = reports["gaps"]
    rows = result.rows[result.rows["label"].isna()]
    row = rows.loc[(rows["prediction"] - rows["first_pass"]).abs().idxmax()]
    assert f"{row.first_pass:.2f} → {row.prediction:.2f} {row.system} , row {row.name} {row.text}" in words(path)


def test_drift_is_told_before_the_ranking(reports, tmp_path):
    result = reports["no systems"][0]
    drift = result.drift(sheet(bias=0).assign(judge=lambda rows: rows["judge"] + 1).drop(columns="label"))
    result.save_report(tmp_path / "drift.html", drift=drift)
    assert drift.sentence in words(tmp_path / "drift.html").partition("before and after")[0]


def test_plots_show_a_sample_of_many_labels(tmp_path):
    audit(sheet(["old", "new"], 500, 400), scale=(1, 5), system="system").save_report(tmp_path / "many.html")
    plots = re.findall(r'<g class="points">.*?</g>', (tmp_path / "many.html").read_text(encoding="utf-8"))
    assert {plot.count("<circle") for plot in plots} == {MAX_POINTS}
