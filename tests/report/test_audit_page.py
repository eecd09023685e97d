import html
import re
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit, audit_criteria
from ddbias_llm.report.audit import MAX_POINTS
from ddbias_llm.report.tables import MAX_SYSTEMS, duels
from tests.allowed_warnings import allowing
from tests.browser import HOSTILE, open_all, spilling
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
    table["notes"], table["other"], table["part"] = HOSTILE, table["judge"][::-1].to_numpy(), [HOSTILE, "<i>"] * 75
    options = {"label": ["label", "second"], "score": ["judge", "other"], "by": "part"}
    return audit(table, scale=(1, 5), system="system", context="question", **options)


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


def words(path):
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?bdi[^>]*>", "", body))).split())


@pytest.mark.parametrize("name", AUDITS)
def test_any_audit_gets_its_answer_and_a_plot_for_each_bias(reports, name):
    result, path = reports[name]
    source = path.read_text(encoding="utf-8")
    assert all(sentence in words(path) for sentence in (*result.summary, *result.notes))
    assert source.count('class="scatter"') == result.biases["found"].sum()
    assert not re.search(r"\b(nan|None|inf)\b", source)
    assert all(0 <= float(place) <= 100 for place in re.findall(r' c?[xy][12]?="([^"]*)%"', source))


@pytest.mark.parametrize("name", ["hostile", "gaps", "percent", "yes or no", "fifty systems", "pairs"])
def test_nothing_spills_on_a_phone_a_desktop_or_paper(reports, page, name):
    page.goto(reports[name][1].as_uri())
    assert spilling(page) == []


def test_users_text_stays_text_and_nothing_is_fetched(reports, page):
    requests, path = [], reports["hostile"][1]
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert page.locator("script, img").count() == 0
    assert requests == [path.as_uri()]
    open_all(page)
    shown = page.locator(".ranking bdi").all()
    assert {name.inner_text() for name in shown} == set(NAMES)
    assert HOSTILE in page.locator("article .whole").first.inner_text()
    assert "Two raters of one row differ by 0.40" in page.inner_text(".raters")


def test_the_marks_stand_at_their_values_on_the_axis(reports, page):
    result, path = reports["percent"]
    page.goto(path.as_uri())

    def places(selector, attribute):
        return [float(mark.get_attribute(attribute)[:-1]) for mark in page.locator(selector).all()]

    ticks = list(map(float, page.locator(".ranking text").all_text_contents()))
    value = np.polynomial.Polynomial.fit(places(".ranking text", "x"), ticks, 1)
    marks = {"judge": ("judge", "cx"), "mean": ("estimate", "cx"), "lower": ("range", "x1"), "upper": ("range", "x2")}
    for column, (kind, attribute) in marks.items():
        assert value(np.array(places(f".ranking .{kind}", attribute))) == pytest.approx(result.means[column], abs=0.1)

    found = result.biases[result.biases["found"]]
    assert len(found) >= 3
    for number, (term, effect) in enumerate(found["effect"].items(), 1):
        plot = f"figure:nth-child({number})"
        ticks = list(map(float, page.locator(f"{plot} text").all_text_contents()))
        value = np.polynomial.Polynomial.fit(places(f"{plot} text", "y"), ticks, 1)
        low, high = (value(places(f"{plot} .effect", end)[0]) for end in ("y1", "y2"))
        assert (high if term == "overall" else high - low) == pytest.approx(effect, abs=0.2)


@pytest.mark.filterwarnings("ignore:Even with every row labelled")
@pytest.mark.parametrize(("name", "text"), [("fifty systems", "text"), ("pairs", "a")])
def test_the_command_draws_the_labels_that_are_needed(reports, ddbias, tmp_path, monkeypatch, name, text):
    result, path = reports[name]
    width, points = re.search(r"narrow the widest interval to ([\d.]+)( points)?", words(path)).groups()
    needed = result.labels_needed(float(width) / (100 if points else 1))
    monkeypatch.chdir(tmp_path)
    result.rows.to_csv("sheet.csv", index=False)
    command = shlex.split(re.search(r"ddbias (label SHEET .* todo.xlsx)", words(path))[1])
    assert ddbias(*("sheet.csv" if part == "SHEET" else part for part in command))[0] == 0
    drawn = result.rows[result.rows[text].isin(pd.read_excel("todo.xlsx").to_numpy().ravel())]
    sides = list(drawn.filter(like="system"))
    wanted, given = (rows[sides].stack().value_counts() for rows in (result.rows.iloc[result.to_label(needed)], drawn))
    assert given.sub(wanted, fill_value=0).min() >= 0


def test_the_rows_most_corrected_are_quoted_past_rows_without_a_score(reports):
    result, path = reports["gaps"]
    rows = result.rows[result.rows["label"].isna()]
    row = rows.loc[(rows["prediction"] - rows["first_pass"]).abs().idxmax()]
    assert f"{row.first_pass:.2f} → {row.prediction:.2f} {row.system}, row {row.name} {row.text}" in words(path)


def test_drift_is_told_before_the_ranking(reports, tmp_path):
    result = reports["no systems"][0]
    drift = result.drift(sheet(bias=0).assign(judge=lambda rows: rows["judge"] + 1).drop(columns="label"))
    result.save_report(tmp_path / "drift.html", drift=drift)
    assert drift.sentence in words(tmp_path / "drift.html").partition("before and after")[0]


def test_plots_show_a_sample_of_many_labels(tmp_path):
    audit(sheet(["old", "new"], 500, 400), scale=(1, 5), system="system").save_report(tmp_path / "many.html")
    plots = re.findall(r'<g class="points">.*?</g>', (tmp_path / "many.html").read_text(encoding="utf-8"))
    assert {plot.count("<circle") for plot in plots} == {MAX_POINTS}


def report_of(result, page, folder):
    result.save_report(folder / "audit.html")
    page.goto((folder / "audit.html").as_uri())


def test_the_first_screen_answers_and_the_details_wait_but_are_printed(reports, page):
    result, path = reports["percent"]
    page.goto(path.as_uri())
    assert page.locator(".answer").all_inner_texts()[0].endswith(result.summary[0])
    assert result.trust in page.locator(".answer").last.inner_text()
    ranking = page.locator(".ranking").bounding_box()
    assert ranking["y"] + ranking["height"] < page.viewport_size["height"]
    assert not page.locator(".measures").is_visible()
    height = page.evaluate("document.body.scrollHeight")
    page.emulate_media(media="print")
    assert page.evaluate("document.body.scrollHeight") > 2 * height


def test_the_title_names_the_file_and_the_judge_and_only_a_screen_is_dark(page, tmp_path):
    sheet(rows=45, labels=15).rename(columns={"judge": "gpt"}).to_csv(tmp_path / "march.csv", index=False)
    report_of(audit(tmp_path / "march.csv", score="gpt", scale=(1, 5)), page, tmp_path)
    assert page.title().startswith("Audit of “gpt” on march.csv")
    backgrounds = []
    for media, scheme in [("screen", "light"), ("screen", "dark"), ("print", "dark")]:
        page.emulate_media(media=media, color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(20, 24, 29)", "rgb(255, 255, 255)"]


def test_the_worst_row_opens_to_its_whole_text_with_line_breaks_and_notes(page, tmp_path):
    whole = "def f():\n    return 1\n\n" + "and so on " * 200 + "\nthe end"
    table = sheet(rows=45, labels=15, bias=0).assign(notes="")
    table.loc[7, ["text", "judge", "label", "notes"]] = whole, 5, 1, "It never runs."
    with pytest.warns(UserWarning, match="contradict"):
        report_of(audit(table, scale=(1, 5)), page, tmp_path)
    page.click(".disagreements > summary")
    worst = page.locator(".disagreements article").first
    assert "Judge 5.00, label 1.00" in worst.inner_text() and "It never runs." in worst.inner_text()
    assert "the end" not in worst.inner_text()
    worst.get_by_text("Show the whole text").click()
    assert whole in worst.inner_text()


def test_the_scorecard_and_the_confusion_table_show_the_audits_figures(reports):
    result, path = reports["yes or no"]
    judge = result.scorecard.iloc[0]
    assert f"true negative rate {judge.tnr:.0%} {judge.tnr_lower:.0%} to {judge.tnr_upper:.0%}" in words(path)
    assert "Labelled no Labelled yes no {} {} yes {} {}".format(*result.confusion.to_numpy().ravel()) in words(path)


def test_a_systems_bias_in_pairs_is_drawn_through_its_dots(page, tmp_path):
    """Of two systems, neither is ever absent from a pair."""
    table = pairs().query("system_a != 'east' and system_b != 'east'").reset_index(drop=True)
    result = audit(table, text=("a", "b"), system=("system_a", "system_b"), scale=(0, 1))
    report_of(result, page, tmp_path)
    term, bias = next(result.biases.query("found").filter(like="system", axis=0).iterrows())
    plot = page.locator(f'.scatter[aria-label$="{term}"]')

    def places(selector, attribute):
        return [float(mark.get_attribute(attribute)[:-1]) for mark in plot.locator(selector).all()]

    ticks = list(map(float, plot.locator("text").all_text_contents()))
    value = np.polynomial.Polynomial.fit(places("text", "y"), ticks, 1)
    heights = [*places(".effect", "y1"), *places(".effect", "y2"), np.mean(places("circle", "cy"))]
    assert value(np.array(heights)) == pytest.approx([bias.effect] * 3, abs=0.02)
    assert places(".effect", "x1")[0] <= min(places("circle", "cx")) < max(places("circle", "cx"))
    assert max(places("circle", "cx")) <= places(".effect", "x2")[0]


def test_names_stay_apart_and_in_order_and_a_tie_is_level(page, tmp_path):
    arabic, long = ["نموذج 1", "نموذج 2"], [f"{'checkpoints/' * 20}step-{step}" for step in (100, 200)]
    table = sheet([*arabic, *long], rows=40).assign(judge=[4, 4, 2, 3] * 10, label=[4, 4, 2, 3] * 10)
    report_of(audit(table, scale=(1, 5), system="system", over="sheet"), page, tmp_path)
    shown = page.locator(".ranking bdi").all_inner_texts()
    assert shown[2:] == long[::-1]
    leader = page.inner_text(".leader")
    assert leader.startswith(f"{arabic[0]} is level with {arabic[1]} at the top")
    assert leader.endswith(f"the judge alone puts {arabic[0]} first, level with {arabic[1]}.")
    assert page.locator(".leader bdi").all_inner_texts() == arabic * 2


def test_head_to_head_is_shown_from_both_sides(reports, page):
    result, path = reports["pairs"]
    page.goto(path.as_uri())
    cells = np.reshape(page.locator(".matrix td").all_text_contents(), (3, 3))
    for pair in result.head_to_head.itertuples():
        a, b = result.means.index.get_indexer([pair.a, pair.b])
        assert (cells[a, b], cells[b, a]) == (f"{100 * pair.win_rate:.0f}", f"{100 - 100 * pair.win_rate:.0f}")
    assert f"{result.means['rating'].iloc[0]:.0f}" in page.inner_text(".ranking")


def test_of_many_systems_head_to_head_keeps_the_best_and_each_ones_neighbours():
    figures = {"votes": 9, "win_rate": 0.7, "lower": 0.6, "upper": 0.8}
    shown = duels([{"a": a, "b": b, **figures} for b in range(200) for a in range(b)], range(200))
    assert list(shown.best) == list(range(MAX_SYSTEMS))
    met, nearest = shown.opponents[100]
    assert (met, [duel.opponent for duel in nearest]) == (199, [*range(90, 100), *range(101, 111)])
    assert [duel.outcome for duel in nearest] == ["loses"] * 10 + ["wins"] * 10


def test_criteria_open_with_their_answers_and_a_grid(page, tmp_path):
    table = sheet(["old", "new"], rows=60, labels=40, bias=0)
    gap = 1.0 * (table["system"] == "new")
    table = table.assign(tone=table["label"] + gap, judge_tone=table["judge"] + gap - 0.5)
    criteria = {HOSTILE: ("judge", "label"), "tone": ("judge_tone", "tone")}
    result = audit_criteria(table, criteria=criteria, scale=(1, 5), system="system")
    report_of(result, page, tmp_path)
    assert "new is ahead of every other system on tone." in page.locator(".answer").first.inner_text()
    assert "The judge is too harsh on tone." in page.locator(".answer").nth(1).inner_text()
    row = page.locator(".system-grid tr", has_text="new").locator("td").all_inner_texts()
    assert [cell.split()[0] for cell in row] == [f"{result[name].means['mean']['new']:.2f}" for name in criteria]
    assert page.locator(".criterion .ranking").count() == 2 and page.locator("script, img").count() == 0
    assert spilling(page) == []


ANSWERS = {"context": "context", "group": "group"}
STORY_RATERS = [f"rater_{number}_coherence" for number in (1, 2, 3)]
# For each set: how it is audited, and a section that only its kind of sheet has or that it is there to show.
REAL_SETS = {
    "code-python": ({**ANSWERS, "scale": (0, 1)}, "disagreements"),
    "nq301": ({**ANSWERS, "scale": (0, 1), "system": "system", "score": ["judge", "judge_davinci_003"]}, "judges"),
    "hanna": (
        {**ANSWERS, "scale": (1, 5), "system": "system", "score": "judge_coherence", "label": STORY_RATERS},
        "raters",
    ),
    "arena": ({"text": None, "scale": (0, 1), "system": ("system_a", "system_b")}, "head-to-head"),
}


@pytest.mark.parametrize("name", REAL_SETS)
def test_a_real_sets_page_fits_and_fetches_nothing(test_data, page, tmp_path, name):
    options, section = REAL_SETS[name]
    table = pd.read_parquet(test_data / "judges" / f"{name}.parquet").sample(200, random_state=0, ignore_index=True)
    table.loc[40:, options.get("label", "label")] = np.nan
    with warnings.catch_warnings(action="ignore"):  # of what is odd in the data, which the page notes
        result = audit(table, **options)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    report_of(result, page, tmp_path)
    assert result.trust in page.inner_text("header")
    assert spilling(page) == []
    assert page.locator(f".{section} :is(table, article)").first.is_visible()
    assert requests == [(tmp_path / "audit.html").as_uri()]
