"""`ddbias demo`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from ddbias_llm.cli.compare import ReadingOptions
from ddbias_llm.cli.label import LabelRequest, PageOptions, label_on_a_page
from ddbias_llm.cli.options import (
    MAX_PORT,
    DecisionOptions,
    EncodingOptions,
    IntervalOptions,
    ScaleOptions,
    SheetOptions,
)
from ddbias_llm.errors import require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "Rate this restaurant review from 1 to 5 stars."
REVIEWS = Path(__file__).parents[1] / "data" / "demo_reviews.csv"
JUDGED = REVIEWS.with_name("demo_judge.csv")
TICKETS = REVIEWS.with_name("demo_tickets.csv")
TOPICS = ["account", "billing", "bug", "feature"]
RUBRIC = REVIEWS.with_name("demo_rubric.txt")
LABELS = Path("ddbias-labels.jsonl")
ROWS_TO_LABEL = 20


def demo(
    context: Context,
    which: Annotated[Literal["reviews", "classes", "judge", "label"], Argument(help="The demo to run.")] = "reviews",
    report: Annotated[
        Path,
        Option(
            help="Where the HTML report goes, by default ddbias-demo.html or ddbias-WHICH.html.", show_default=False
        ),
    ] = Path("ddbias-demo.html"),
    port: Annotated[int, Option(min=0, max=MAX_PORT, help="Of `demo label`. By default any free one.")] = 0,
) -> None:
    """Correct a small model's star ratings of bundled reviews.

    `demo classes` corrects its topics of support tickets.
    `demo judge` audits a judge, and `demo label` opens the labelling page. Those two download nothing.
    """
    from ddbias_llm.data.files import check_output

    if which == "label":
        return _label(port)
    source = context.get_parameter_source("report")
    if which != "reviews" and source and source.name == "DEFAULT":
        report = Path(f"ddbias-{which}.html")
    check_output(report, [REVIEWS, JUDGED, TICKETS])
    {"reviews": _reviews, "classes": _classes, "judge": _judge}[which](report)


def _label(port: int) -> None:
    print("The questions and answers are model-written, so this shows the workflow and is no benchmark.")
    sheet, scale = SheetOptions(context_column="question"), ScaleOptions(scale=(1, 5))
    reading = ReadingOptions(sheet, scale, IntervalOptions(), EncodingOptions())
    request = LabelRequest(judged=JUDGED, k=ROWS_TO_LABEL, output=LABELS, reading=reading)
    label_on_a_page(request, PageOptions(page=True, rubric=RUBRIC, port=port), DecisionOptions())


def _judge(report: Path) -> None:
    import pandas as pd

    from ddbias_llm.auditing.result import audit

    sheet = pd.read_csv(JUDGED)
    full = sheet.groupby("system")["full_label"].mean()
    print(
        f"A judge scored {len(full)} systems' answers to {sheet['question'].nunique()} questions, from 1 to 5. "
        f"{sheet['label'].count()} of the {len(sheet)} answers have a label.\n"
        "The texts, labels and scores are model-written: a score is a formula of the label, a bonus for length\n"
        "and noise, and no real judge's. So this shows the workflow and is no benchmark.\n",
        flush=True,
    )
    result = audit(JUDGED, scale=(1, 5), system="system", context="question", group="question")
    print(result)
    print("\nThe sheet also has a label for every row, which the audit did not see. By those:")
    for row in result.means.itertuples():
        place = "inside" if row.lower <= full[row.Index] <= row.upper else "outside"
        print(f"  {row.Index:<9}{full[row.Index]:.2f}, {place} its interval of {row.lower:.2f} to {row.upper:.2f}")
    result.notes.append("This demo's texts, labels and scores are model-written, so it is no benchmark.")
    result.save_report(report)
    print(f"\nThe full report is in {report}.")


def _classes(report: Path) -> None:
    require("torch", "This demo, unlike `ddbias demo judge`,")
    import pandas as pd

    from ddbias_llm.classifier import DDbiasClassifier

    tickets = pd.read_csv(TICKETS)
    clean, new = tickets[tickets["split"] == "clean"], tickets[tickets["split"] == "new"]
    print(f"{MODEL} sorts {len(new)} support tickets by topic, corrected with {len(clean)} labelled ones.")
    print("The tickets and labels are model-written, so this shows the workflow and is no benchmark.\n", flush=True)

    classifier = DDbiasClassifier(MODEL, TOPICS, instruction="What is this support ticket about?")
    rows = new.join(classifier.fit(clean["text"], clean["label"]).predict_details(new["text"]))
    print(f"{'label':<9}{'before':<9}{'after':<14}{'90% candidates':<24}ticket")
    for row in rows.head(6).itertuples():
        after, candidates = f"{row.prediction} {row.probability:.0%}", ", ".join(rows["candidates"][row.Index])
        print(f"{row.label:<9}{row.first_pass:<9}{after:<14}{candidates:<23} {str(row.text)[:36]}...")

    evaluation = classifier.evaluate(new["text"], new["label"])
    evaluation.save_report(report)
    print("\nAccuracy")
    for method, accuracy in evaluation.errors["accuracy"].sort_values().items():
        print(f"  {method:<29}{accuracy:.0%}")
    print(f"\nThe candidates hold {evaluation.coverage:.0%} of the labels.")
    print(f"Verdict: {evaluation.verdict}. The full report is in {report}.")


def _reviews(report: Path) -> None:
    require("torch", "This demo, unlike `ddbias demo judge`,")
    import numpy as np
    import pandas as pd

    from ddbias_llm.pipeline import DDbiasPipeline

    reviews = pd.read_csv(REVIEWS)
    clean, new = reviews[reviews["split"] == "clean"], reviews[reviews["split"] == "new"]
    print(f"{MODEL} rates {len(new)} restaurant reviews, corrected with {len(clean)} labelled ones.")
    print(
        "The reviews and their labels are model-written, so this shows the workflow and is no benchmark.\n", flush=True
    )

    pipe = DDbiasPipeline(MODEL, instruction=INSTRUCTION, scale=(1, 5)).fit(clean["text"], clean["label"])
    rows = new.join(pipe.predict_details(new["text"]))

    print("label  before  after  90% interval  review")
    for row in rows.head(6).itertuples():
        numbers = f"{row.label:5.1f} {row.first_pass:7.1f} {row.prediction:6.1f}   {row.lower:.1f} to {row.upper:.1f}"
        print(f"{numbers}   {row.text[:44]}...")
    print("\nMean absolute error, in stars")
    for name, values in {
        "always the clean labels' median": np.median(clean["label"]),
        "before: the model's first pass": rows["first_pass"],
        "after: corrected by DDbias": rows["prediction"],
    }.items():
        print(f"  {name:<33}{(rows['label'] - values).abs().mean():.2f}")
    print(f"\nThe intervals hold {rows['label'].between(rows['lower'], rows['upper']).mean():.0%} of the labels.")
    staff = new["text"].str.contains("service|waiter|staff|server|host|manager|owner|crew", case=False)
    groups = np.where(staff, "mentions the staff", "does not")
    evaluation = pipe.evaluate(new["text"], new["label"], by=groups)
    evaluation.save_report(report)
    print(f"Verdict: {evaluation.verdict}. The full report is in {report}.")
