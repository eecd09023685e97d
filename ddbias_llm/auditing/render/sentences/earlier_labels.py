"""The words for what became of the labels in filled sheets, which may be from earlier weeks."""

from ddbias_llm.auditing.render.sentences.base import register

register(
    {
        "labels without a row": (
            "In {file}, {count:,} of the {total:,} labels found no row with the same answer to the same question."
        ),
        "labels of other systems": (
            "In {file}, {count:,} of the {total:,} labels were drawn for another system, or for one whose answers have "
            "since changed. They count for their own answers, and stand for no others."
        ),
        "no labels yet": "There are no labels in {file} yet.",
    }
)
