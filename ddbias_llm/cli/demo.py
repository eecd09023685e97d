"""`ddbias demo`"""

from pathlib import Path
from typing import Annotated

from typer import Option

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "Rate this restaurant review from 1 to 5 stars."
REVIEWS = Path(__file__).parents[1] / "data" / "demo_reviews.csv"


def demo(report: Annotated[Path, Option(help="Where the HTML report goes.")] = Path("ddbias-demo.html")) -> None:
    """Correct a small model's star ratings of bundled reviews, and show the error before and after."""
    import numpy as np
    import pandas as pd

    from ddbias_llm.io.files import check_output
    from ddbias_llm.pipeline import DDbiasPipeline

    check_output(report, [])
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
