"""The words for what became of the labels in filled sheets, and of the rows of several sheets."""

from ddbias_llm.auditing.render.sentences.base import register

register(
    {
        "labels without a row": (
            "In {file}, {count:,} of the {total:,} labels found no row with the same answer to the same question."
        ),
        "labels of lookalikes": (
            "In {file}, {count:,} of the {total:,} labels went to a row that shows the same text but may not be the "
            "one drawn, since the sheet has changed."
        ),
        "labelled answers changed": (
            "The answers that were labelled in {file} have changed more often than the others, as when the failures "
            "that raters found are mended. The other labels count for their own answers alone."
        ),
        "labels without a record": (
            "{count:,} labels do not show what they were drawn from, since their files are of an earlier release or "
            "lack the column 'draw'. They count for their own answers, and stand for no others."
        ),
        "skipped rows": "In {file}: {skips}",
        "no labels yet": "There are no labels in {file} yet.",
        "rescored answers": (
            "{count:,} answers are in several files with different scores. Each counts once, with its score in {files}."
        ),
    }
)
