"""The places at which a reply's prose states an answer, and how firmly it does so."""

import math
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ddbias_llm.data.failures import Notices
from ddbias_llm.data.quoting import Quotations
from ddbias_llm.data.vocabulary import BETTER, CLOSE, OPEN, STOP, Vocabulary


class Rank(IntEnum):
    """The plainest comes first."""

    FINAL = 0  # Final score: 4, [[4]]
    VERDICT = 1  # Score: 4, I give it 4
    ANSWER = 2  # Answer: 4
    PASSING = 3  # 4/5, B is better
    LOOSE = 4  # I'd say 4
    OTHER = 5  # Clarity: 4, which is never read, but may contradict


class Statement(NamedTuple):
    value: float
    start: int
    end: int
    rank: Rank
    is_quoted: bool = False
    is_denied: bool = False  # It is negated, doubted or only supposed.
    is_firm: bool = True  # It is a verdict on the whole, or a sentence to itself at either end of the reply.
    is_within_sentence: bool = False
    is_between_marks: bool = False  # There are quotation marks before and after it, however far off.

    @property
    def is_own(self) -> bool:
        return not (self.is_quoted or self.is_denied)


FINAL = r"(?:final|overall|total)"
VERDICT = r"(?:score|rating|grade|mark|verdict|judge?ment|decision|winner)"
KEY = rf"(?:{VERDICT}|answer|result|label|choice|stars|classification|assessment|evaluation)"
BOOKKEEPING = r"(?:confidence|certainty|probability|retries|retry|attempts?|tries|tokens|count|index|id|version|max)"

_ASIDE = rf"{CLOSE}(?: ?\([^()\n]{{0,30}}\)| out of \d{{1,3}})?{CLOSE}[ \t]{{0,3}}"
_ARTICLE = r"(?-i: an?(?= ))?"  # in lower case, since A may be a choice
_SIDE = r"(?:(?:assistant|response|answer|option|output|model) )?"
_COLON = rf"{_ASIDE}[:=]{_ARTICLE}{OPEN}{_SIDE}"
IS = rf"{_ASIDE}(?:[:=]|(?:is|would be)\b:?){_ARTICLE}{OPEN}{_SIDE}"
_I_GIVE = (
    r"\bI(?:'d|'ll| would| will)? (?:give|rate|score|grade|award|assign|choose|pick|prefer|select)"
    rf"(?: it| this| (?:the|this) \w{{1,20}})?(?: as)?(?: an?(?= ))?(?: {KEY} of)? {OPEN}{_SIDE}"
)
_WITHHELD = r"(?P<answer>null|none|n/a|unknown|unclear|undecided|\d{21,}+)\b(?! of)"
_COUNTED = r" (?!as\b|is\b|stars|points)(?:of|[a-z]{1,20}s)\b"  # as in "4/5 tests"
# @ stands for an answer.
_FORMS = {
    Rank.FINAL: (
        rf"(?:\[\[ ?|\[RESULT\]{OPEN}|<{KEY}>{OPEN})@",
        rf"\b(?:{FINAL}[ _]{VERDICT}{IS}|(?:final answer|overall){_COLON}|my final answer{IS})@",
    ),
    Rank.VERDICT: (
        rf"(?<![a-z]){VERDICT}(?: point)?{IS}@",
        rf"(?<![a-z]){VERDICT}{_COLON}{_WITHHELD}",
        rf"(?<![a-z]){VERDICT}{_COLON}(?P<negated>not ){OPEN}@",
        rf"{_I_GIVE}@{STOP}",
        r"\\boxed\{(?:\\text\{)?@",
    ),
    Rank.ANSWER: (rf"\b{KEY}{_COLON}@", rf"^{OPEN}{VERDICT}(?: point)?(?: -)? {OPEN}@"),
    Rank.PASSING: (
        rf"^{OPEN}{_SIDE}@{CLOSE}[.!]?{CLOSE}[ \t]{{0,16}}$",
        rf"\A{OPEN}@(?!:[^:]{{0,80}}\s\d:)(?={CLOSE}(?: ?[,;:!(]| - | (?:because|since)\b)|\*\*)",
        rf"\A{OPEN}(?!1\.\s)@(?P<listed>{CLOSE}\.\s(?!(?s:.{{0,2000}}?)\s\d\.\s))",
        rf"(?<![\w.,/-])(?<!to )(?<!or )(?<!and )(?<!of )@(?(whole)(?!{_COUNTED})|(?(unit){STOP}|(?!)))",
        rf"\b(?:{VERDICT} of|(?:deserves|merits|earns)(?: an?)?) {OPEN}@{STOP}",
        rf"\b{KEY}{IS}@",
        rf"\b(?:wait|actually),? {OPEN}@{CLOSE}[.!]?\Z",
        rf"(?<![\w']){_SIDE}@(?(word)|(?!)){BETTER}",
        rf"\bis{_ARTICLE} {OPEN}@(?(word)|(?!))(?={CLOSE}[.!]|{CLOSE}\Z)",
    ),
    Rank.LOOSE: (
        rf"\A{OPEN}(?P<answer>yes|no) (?:it|the|this|that|they|there)\b",
        rf"(?:\bI(?:'d| would) say{_ARTICLE}|\ba solid|, so) {OPEN}@{CLOSE}[.!]?\Z",
    ),
    Rank.OTHER: (rf"(?:[:.!?\"'`\xbb]|\bgets(?: an?)?)\s{OPEN}@{CLOSE}[.!]?\Z",),
}

_REACH = 200  # characters before a statement in which its sentence is sought
_LONGEST_LABEL = 20
_SENTENCE_END = re.compile(r"""[.!?]["')*]{0,3}\s|\n""")
# A doubt or a condition reaches over commas, and a negation does not.
_TURN = r"[;:](?=.{0,200}[a-z])|\b(?:but|so|therefore|thus|hence|and I)\b"
_DOUBTED = re.compile(
    r"\b(?:(?<!no )doubt\w*|unsure|uncertain|unlikely|whether|(?<!even )if|unless|unclear that|disagree"
    rf"|claims that|says|wrote|thinks|asks for|(?:user|author|student) gave|to (?:earn|get|reach))\b(?:(?!{_TURN}).)*$",
    re.I,
)
_NEGATED = re.compile(
    r"(?:n't|\b(?:not|cannot|never|neither|nor|no(?! doubt| it| th)|nobody|nothing|none of|hardly|unable"
    r"|either|maybe|perhaps|possibly|might|part of(?= it)"
    r"|(?:false|wrong|untrue|hard) (?:that|to)|claims (?:the|it)|rather than|instead of|short of|far from))\b"
    rf"(?:(?!{_TURN}|[,()]| - |\b(?:and|because)\b).)*$",
    re.I,
)
# Such a number is about the scale or the run, and not about the judged text.
_NO_VERDICT = re.compile(
    rf"(?<![a-z])(?:{BOOKKEEPING}|maximum|minimum|min|highest|lowest|top|perfect|possible|passing"
    r"|previous|expected|example)[ _]$",
    re.I,
)
_OF_THE_RUN = re.compile(rf"(?<![a-z]){BOOKKEEPING}[ *\"']{{0,3}}:?[ *]{{0,3}}$", re.I)
_TAKEN_BACK = re.compile(rf"{CLOSE}(?:\?| (?:is|would|seems)(?: be)?(?:n't| not| too| un\w+| wrong)\b)", re.I)
_LEADS = ("the", "my", "our", "final", "overall")  # words that may come before a verdict on the whole
_END = re.compile(r"""[\s*"'`\])}.!]{0,16}\Z""")


class Prose:
    """Finds the statements of the answers in a vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._forms = [
            (rank, re.compile(form.replace("@", vocabulary.pattern), re.I | re.M))
            for rank, forms in _FORMS.items()
            for form in forms
        ]

    def statements(self, text: str, cut: bool, thinking: str) -> list[Statement]:
        """In the order of the text, each in its plainest form. In a text that was `cut`, "2. It" may be a list's."""
        quotations = Quotations(text, thinking)
        notices = Notices(text)
        by_place: dict[int, Statement] = {}
        for rank, match in self._matches(text, cut):
            if (start := match.start("answer")) in by_place or notices.open_line(start):
                continue
            statement = self._statement(rank, match, quotations)
            may_count_tries = rank >= Rank.PASSING and notices.share_line(start)
            by_place[start] = statement._replace(value=math.nan) if may_count_tries else statement
        found = [by_place[start] for start in sorted(by_place) if not _is_bookkeeping(text, start)]
        return [one for one in found if one.is_firm or text[one.start : one.end].upper() != "N/A"]  # a part may be N/A

    def _matches(self, text: str, cut: bool) -> Iterator[tuple[Rank, re.Match[str]]]:
        for rank, form in self._forms:
            for match in form.finditer(text):
                if not (cut and match.groupdict().get("listed")):
                    yield rank, match

    def _statement(self, rank: Rank, match: re.Match[str], quotations: Quotations) -> Statement:
        text, begin = match.string, match.start()
        start, end = match.start("answer"), match.end("rival" if match.groupdict().get("rival") else "answer")
        sentence = _SENTENCE_END.split(text[max(begin - _REACH, 0) : begin])[-1]
        # The verdict "not 4" is the judge's own. It has no value, and so it contradicts any other.
        approach = sentence if match.groupdict().get("negated") else sentence + text[begin:start]
        is_denied = any(cue.search(approach) for cue in (_DOUBTED, _NEGATED))
        is_denied |= bool(_NO_VERDICT.search(sentence) or _TAKEN_BACK.match(text, match.end()))
        is_quoted = quotations.hold(begin, end)

        lead = re.findall(r"[^\W\d_]+", sentence.lower())
        names_part = len(lead) == 1 and lead[0] not in _LEADS  # as "Clarity score: 3" does
        closes = not lead and bool(_END.match(text, match.end()))
        opens = begin == 0 and rank == Rank.PASSING
        is_firm = not names_part if rank <= Rank.VERDICT else rank < Rank.OTHER and (closes or opens)
        is_between_marks = quotations.may_hold(start, end)
        value = self._vocabulary.value(match)
        return Statement(value, start, end, rank, is_quoted, is_denied, is_firm, len(lead) > 1, is_between_marks)


def _is_bookkeeping(text: str, start: int) -> bool:
    """As the 5 of "Confidence: 5", and unlike that of "Perfect: 5/5"."""
    return bool(_OF_THE_RUN.search(text[max(start - _LONGEST_LABEL, 0) : start]))
