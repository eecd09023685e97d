"""`Comparison`, which says whether a candidate may replace a baseline."""

from collections.abc import Sequence
from typing import Any

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.comparison import Evidence, compare
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.labelling.sampler import Queue
from ddbias_llm.auditing.render.markdown import comparison_as_markdown
from ddbias_llm.auditing.render.sentences import say
from ddbias_llm.auditing.render.wording import wording_for
from ddbias_llm.core.comparison import Decision
from ddbias_llm.core.learner import Indices


class Comparison:
    """What `Audit.compare` found. Figures are in the labels' units, or win rates for pairs.

    Attributes
    ----------
    decision, sentence, notes
        "pass" if the `candidate` is at most the `margin` worse than the `baseline`. "fail" if it is worse, and not
        shown to be within the margin. Otherwise "undecided". Then the same in words, and what to bear in mind.
    difference, lower, upper
        The candidate less the baseline. The interval holds even if you look again after every ten labels. It holds all
        that is possible for missing answers, and for those that fewer than three labels stand for. While those are
        most of a system's, the difference is the `judge_difference`.
    differing, labelled
        How many answers only one of the two gave, and how many of those have labels.
    labels_needed, can_be_settled
        About how many more labels bring a decision. If even all that are left may not, it is their number.
    """

    decision: Decision
    baseline: Any
    candidate: Any
    margin: float
    difference: float
    lower: float
    upper: float
    judge_difference: float
    differing: int
    labelled: int
    labels_needed: int
    can_be_settled: bool

    def __init__(
        self,
        evidence: Evidence,
        settings: Settings,
        baseline: Any,
        candidate: Any,
        margin: float | None,
        notes: Sequence[Finding] = (),
    ) -> None:
        self._result, self._settings = compare(evidence, settings, baseline, candidate, margin), settings
        assert self._result.headline
        vars(self).update(self._result.attributes)
        self._wording = wording_for(evidence.layout, evidence.label_range)
        self.sentence = say(self._result.headline, self._wording)
        self.notes = [say(note, self._wording) for note in (*self._result.notes, *notes)]

    @property
    def queue(self) -> Queue:
        """All rows that are left to label, in their order. However many are taken, they cover both systems."""
        return self._result.queue

    @property
    def pools(self) -> list[Indices]:
        """What the `queue` is drawn from: for each system, a row of every differing answer, labelled or not."""
        return self._result.pools

    def to_label(self, k: int = 30) -> Indices:
        """Return the positions of `k` rows to label next, which are random differing answers of both systems."""
        return self.queue.draw(k)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes in JSON's types."""
        about = {"sentence": self.sentence, "notes": self.notes, "level": self._settings.level}
        return {**self._result.attributes, **about}

    def to_markdown(self) -> str:
        """Return a summary for a pull request."""
        return comparison_as_markdown(self.to_dict(), self._wording)

    def __str__(self) -> str:
        return "\n".join([self.sentence, *self.notes])

    __repr__ = __str__
