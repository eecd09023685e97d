"""Columns of labels that answer different questions, which an audit would average as if they were raters.

The values cannot tell: real raters may agree less than two criteria do. So the headers decide.
"""

import re
from collections.abc import Iterable, Sequence

from ddbias_llm.auditing.labelling.criterion import FLAG
from ddbias_llm.errors import warn

USUAL_CRITERION = re.compile(
    r"accura(cy|te)|adequacy|clarity|coheren(ce|cy|t)|complete(ness)?|complexity|concise(ness)?|consisten(cy|t)"
    r"|correct(ness)?|coverage|creativity|empathy|engag(ement|ing(ness)?)|factual(ity)?|faithful(ness)?|fluen(cy|t)"
    r"|grammar|grounded(ness)?|hallucination|harm(ful|less)(ness)?|helpful(ness)?|honesty|informative(ness)?"
    r"|naturalness|originality|polite(ness)?|readability|relevan(ce|cy|t)|safety|style|surprise|tone|toxicity"
    r"|truthful(ness)?|useful(ness)?|verbosity"
)
# Words that say what kind of column it is, and nothing about its criterion.
LABEL_WORDS = frozenset({"label", "labels", "human", "gold", "rating", "score", "true"})
JUDGE_WORDS = frozenset({"judge", "llm", "gpt", "auto", "score"})

Words = frozenset[str]


def warn_of_mixed_criteria(label_headers: Sequence[str], sheet_headers: Iterable[str]) -> None:
    """Warn if the columns of labels look like several criteria. `sheet_headers` are those of the judged sheet."""
    label_headers = list(dict.fromkeys(label_headers))
    other_headers = [_words(header) for header in sheet_headers if header not in label_headers]
    judged = {words - JUDGE_WORDS for words in other_headers if words & JUDGE_WORDS}
    topics = {header: topic for header in label_headers if (topic := _topic(header, judged))}

    # Beside a column with no topic, "fluency" is another question, whereas "ann_fluency" may be another rater.
    is_bare = any(_words(header) - LABEL_WORDS == topic for header, topic in topics.items())
    is_beside_others = is_bare and len(topics) < len(label_headers)
    if len(set(topics.values())) > 1 or is_beside_others:
        looks = "looks like a criterion" if len(topics) == 1 else "look like criteria"
        warn(
            f"Among the columns of labels, {list(topics)} {looks} and not like raters. Raters' labels are averaged "
            f"into one. To audit each criterion, give {FLAG} NAME=SCORE:LABEL for each, or call audit_criteria."
        )


def _topic(header: str, judged: set[Words]) -> Words:
    """Return the words of a header that name a criterion: a usual one, or one that has a judge's column too."""
    words = _words(header) - LABEL_WORDS
    usual = frozenset(filter(USUAL_CRITERION.fullmatch, words))
    return usual or (words if words in judged else frozenset())


def _words(header: str) -> Words:
    """Split a header into words of two or more letters, also where a capital begins a new one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(header))
    return frozenset(re.findall(r"[^\W\d_]{2,}", spaced.casefold()))
