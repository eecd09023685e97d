"""The places at which a reply's prose states an answer, and how firmly it does so."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

# What one answer looks like in a reply, and its value: 4, four, 4/5, 80%, yes or A>B.

# One character for one, so that places in the reply stay as they are: full-width forms, and typographic marks.
PLAIN = {0xFF01 + n: 0x21 + n for n in range(94)} | dict(
    zip(map(ord, "\u2212\u2013\u2014\u2018\u2019\u201c\u201d\u3002\xa0\r"), "---''\"\".  ", strict=True)
)

# Every repetition is bounded, so the time is linear in the reply's length.
OPEN = r"""(?:[\s*"'`\[({#]|>(?= )){0,16}"""
CLOSE = r"""[*"'`\])}]{0,6}"""
# The phrase ends here, unlike that of "4 errors".
STOP = r"(?![ \t]{1,4}(?!(?:because|since|as|but|for|overall|stars?|points?|out of)\b)\w)"
BETTER = r" is (?:the |a |much |far |slightly |clearly )?be(?:tter|st)\b"

_TRUTHS = {0.0: ("no", "false", "fail", "failed"), 1.0: ("yes", "true", "pass", "passed")}
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMERAL = (
    r"(?>[-+]?[$€£]?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}(?!\d)(?:\.\d{1,20})?|\d{1,20}(?:[.,]\d{1,20})?|\.\d{1,20}))"
    r"(?![a-z\d]|[.,:_]\d)"
)
_FRACTION = r" ?[\xbc-\xbe\u2150-\u215e\xb2\xb3\xb9]| \d[/\u2044]\d\b| and a half| point (?:five|\d)"
_RANGE = r" ?(?:[-/+&~^\u2192\xb1\u2260\u2264\u2265]|-?>|<|[<>!]=|to |and |vs\.? )|,? ?or (?:maybe |perhaps )?"
_OPEN_ENDED = r"\+| or (?:higher|lower|more|less|better|worse)\b| out of [a-z]"
_COMPARED = r">>?|<<?|~?=|\u2248"
# The top of a scale that is named beside an answer.
_TOP = re.compile(
    r"(?:out of |\(max(?:imum)?:? |(?:\(|scale of |scale from )\d{1,3} ?(?:-|to) ?|(?=\d{1,3}.point scale))"
    r"(\d{1,4})\b(?![.,]\d| ?[=:] ?[a-z])",
    re.I,
)
_LEADS_TO_TOP = re.compile(rf"{CLOSE},? ?(?:\((?=out)|\(?on a |(?=\(|out))", re.I)


def word_key(word: str) -> str:
    return " ".join(word.translate(PLAIN).lower().split())


class Vocabulary:
    """The `pattern` takes an answer with all that qualifies it, so that a part of one is never read for the whole."""

    def __init__(self, low: float, high: float, words: Sequence[tuple[str, float]], numerals: bool) -> None:
        self._low, self._high = low, high
        self.values = _word_values(low, high, words)
        spelled = "|".join(map(re.escape, sorted(self.values, key=len, reverse=True)))
        word = rf"(?:{spelled})(?!\w|['-]\w|[.,]\d)(?:{STOP}|(?={BETTER}))"
        numeral = _NUMERAL if numerals else "(?!)"
        either = f"(?:{word}|{numeral})"
        whole = r"\*{0,2}(?: ?[/\u2044] ?| (?:stars? |points? )?(?:out of|of|over) (?:a possible )?)"
        unit = rf"(?P<percent> ?%)|{whole}(?P<whole>{_NUMERAL}|five|ten)|(?P<unit> stars?\b)"
        compared = rf"(?(word) ?(?P<sign>{_COMPARED}) ?(?P<rival>{word})|(?!))"
        listed = rf"{CLOSE} ?[,;|] ?[\"'\[(]{{0,2}}(?P<next>{either}){STOP}(?! ?/| out of)"
        more = rf"(?P<more>{_FRACTION}|{_OPEN_ENDED}|(?:{_RANGE}) ?{either}|{listed}| {numeral}\])"
        self.pattern = rf"(?>(?P<answer>(?P<word>{word})|{numeral})(?:{unit})?(?:{compared}|{more})?)"

    def value(self, match: re.Match[str]) -> float:
        """NaN for a list or a range, for "not 4", and for an answer on another scale."""
        value, parts = self._number(match["answer"]), match.groupdict()
        is_repeated = parts.get("word") and parts.get("next") and self._number(parts["next"]) == value
        if (parts.get("more") and not is_repeated) or parts.get("negated") or _is_bracketed_list(match):
            return math.nan
        if parts.get("sign"):
            return self._preferred(value, parts["sign"], self._number(parts["rival"]))
        top = parts.get("whole") or _named_top(match)
        if top and self._high not in (self._number(top), math.inf):
            return math.nan
        if parts.get("percent") and self._high not in (100, math.inf):
            return value / 100 if (self._low, self._high) == (0, 1) else math.nan
        return value

    def _preferred(self, left: float, sign: str, right: float) -> float:
        """Equals are a tie, if there is a choice for one."""
        if sign[0] in "<>":
            return left if sign[0] == ">" else right
        tie = self.values.get("tie", (left + right) / 2)
        return tie if tie in self.values.values() else math.nan

    def _number(self, text: str) -> float:
        if (key := word_key(text)) in self.values:
            return self.values[key]
        text = re.sub("[$€£]", "", text)
        grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text)
        try:
            return float(text.replace(",", "" if grouped else "."))
        except ValueError:  # such as N/A, or a word in a letter case that has no way back
            return math.nan


def _word_values(low: float, high: float, words: Sequence[tuple[str, float]]) -> dict[str, float]:
    """True and pass mean what yes does, and without choices all mean 1 on a scale of 0 to 1."""
    own = {word_key(word): value for word, value in words}
    values = {} if own else {word: float(count) for count, word in enumerate(_COUNTS)}
    for truth, synonyms in _TRUTHS.items():
        if len(meant := {own[word] for word in synonyms if word in own}) == 1:
            values |= dict.fromkeys(synonyms, meant.pop())
        elif not own and (low, high) in ((0, 1), (-math.inf, math.inf)):
            values |= dict.fromkeys(synonyms, truth)
    return values | own


def _is_bracketed_list(match: re.Match[str]) -> bool:
    """Within brackets, a comma parts two numbers, and is no decimal mark."""
    before = match.string[max(match.start("answer") - 4, 0) : match.start("answer")]
    parts = match.groupdict()
    is_bare = not (parts.get("word") or parts.get("whole"))
    return is_bare and "," in match["answer"] and before.rstrip().endswith(("[", "(", "{"))


def _named_top(match: re.Match[str]) -> str | None:
    """As the 10 of "Score (1-10): 4" and of "Score: 4 (out of 10)"."""
    top = _TOP.search(match.string, match.start(), match.start("answer"))
    if not top and (lead := _LEADS_TO_TOP.match(match.string, match.end())):
        top = _TOP.match(match.string, lead.end())
    return top[1] if top else None


# Notices of a failed or repeated call, which a harness may store where the judge's reply belongs.
#
# A judge may well write about errors and timeouts. So a notice must be a clause by itself, as "Rate limit exceeded" is,
# and not the subject of one, as in "Rate limit errors are not handled".

_CALL = (
    r"(?:api|request|call|connection|server|service|provider|upstream|gateway|network|endpoint|backend|host|engine"
    r"|socket|stream|read|judge|grader|grading|scoring|evaluation|inference|generation|authentication|llm)"
)
_WENT_WRONG = (
    r"(?:error|failure|failed|timeout|timed out|unavailable|not available|overloaded|unreachable|refused|reset"
    r"|aborted|cancell?ed|interrupted|disconnected|throttled)"
)
_IS = r"(?: (?:is|has|has been))?(?: (?:temporarily|currently))?"
_LIMIT = r"(?:(?:rate|token|usage|request) limit|quota|retries|deadline|resources?|credits?|context (?:length|window))"
_PHRASES = (
    rf"(?:[\w.-]{{1,30}} ){{0,2}}{_CALL}{_IS} {_WENT_WRONG}",
    rf"(?:\w{{1,12}} ){{0,2}}{_LIMIT}{_IS} (?:exceeded|reached|exhausted|hit)",
    rf"(?:the )?(?:model|server){_IS} (?:overloaded|unavailable|not found|loading|busy)",
    r"rate[ _-]?limit(?:ed|[ _]exceeded|[ _]error)?|too many requests|bad (?:gateway|request)|(?:over|at) capacity",
    r"insufficient[ _](?:quota|credits?|balance)|(?:invalid|incorrect|missing) api key|connection (?:closed|lost)",
    r"an? (?:\w{1,12} )?error occurred|something went wrong|(?:timeout|timed out) after \w{1,12}",
    r"(?:HTTP(?:/[\d.]{1,3})?|status(?: code)?|error(?: code)?):? ?[45]\d\d(?: [a-z]{1,12}){0,3}",
    r"(?:failed to|unable to|could not) (?:connect|(?:parse|get|fetch)(?: \w{1,8})? (?:reply|response|score))",
    r"(?:retrying|reconnecting|backing off|will retry|trying again|please (?:try again|retry|wait))"
    r"(?: (?:the )?(?:request|call|later|now|attempt))?",
)
# These may be a judge's words too, so they are notices only with nothing else in their clause.
_WORDS = (
    r"overloaded|timeout|timed out|unavailable|unauthori[sz]ed|forbidden|throttled|waiting|pending|queued|loading"
    r"|processing|cancell?ed|aborted|skipped|error|exception|retry|retried|attempt|try|failed(?= ?[(\[]?\d+/)"
)
_CLAUSE_END = r"(?= {0,2}(?:[^\w\s']|\d|$))(?!-\w)"
_GOES_ON = r"(?= (?:for|after|in|on|while|when|to|by|with|due|from|at|during)\b)"
_PHRASE = rf"(?:{'|'.join(_PHRASES)})(?:{_CLAUSE_END}|{_GOES_ON})"
_WORD = rf"(?:{_WORDS}){_CLAUSE_END}"

# What a logger puts first: a time, a status, a name in brackets or a level.
_LOG_PREFIX = r"(?:\[[^\]\n]{0,60}+\]|[\W\d]|(?<=\d)[TZ]|(?:warn(?:ing)?|error|info|debug)\b[\w.:]{0,40}+)"
_OPENS_LINE = re.compile(rf"\A(?>{_LOG_PREFIX}){{0,60}}?{_PHRASE}", re.I)
_OPENS_CLAUSE = re.compile(rf"(?:\A|[.:;,|\]\d-] |[(\[])(?:{_PHRASE}|{_WORD})", re.I)
# As a program prints an exception, or a server's JSON for one.
_EXCEPTION = re.compile(
    r"""\A[\w.]{0,60}(?:error|exception)(?: code)?:?(?: \d+)?:|\A.{0,200}?["']error["'] ?: ?["'{t]""", re.I
)
_LONGEST_LINE = 2000  # characters of a line in which a notice is sought


class Notices:
    """The lines of a reply that tell of the call."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._found: dict[tuple[re.Pattern[str], int], bool] = {}

    def open_line(self, place: int) -> bool:
        """Say whether a notice opens the line at this place. Then nothing in that line is the judge's."""
        is_first = self._text.find("\n", 0, place) < 0
        return self._has(_OPENS_LINE, place) or (is_first and self._has(_EXCEPTION, place))

    def share_line(self, place: int) -> bool:
        """Say whether any clause of that line may be one. Then a number in passing may be a count of tries."""
        return self._has(_OPENS_CLAUSE, place)

    def _has(self, form: re.Pattern[str], place: int) -> bool:
        start = self._text.rfind("\n", 0, place) + 1
        if (form, start) not in self._found:
            line = self._text[start : start + _LONGEST_LINE].partition("\n")[0]
            self._found[form, start] = bool(form.search(line))
        return self._found[form, start]


def is_notice(text: str) -> bool:
    """Say whether a text, such as the reason beside a score, opens with a notice that no judge would write.

    >>> is_notice("Request timed out."), is_notice("Error: the date is wrong."), is_notice("Retrying is missing.")
    (True, False, False)
    """
    return bool(_OPENS_LINE.match(text[:_LONGEST_LINE]))


# The parts of a reply that are somebody else's words.

_QUOTATION = re.compile(
    r"""(?<![\w\\])"(?:\\.|[^"\n\\]){1,1000}+"(?!\w)"""
    r"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,1000}+'"
    r"|\u201c[^\u201c\u201d\n]{1,1000}+\u201d|\xab[^\xab\xbb\n]{1,1000}+\xbb"
    r"|(?<!`)`[^`\n]{1,1000}+`(?!`)"
    r"|(?<=\w )\{[^{}\n]{1,1000}+\}(?=[ ,.]{0,2}\s{1,4}\w)"  # an object within a sentence
    r"|^>.*",
    re.M,
)
_OPENING_MARK = re.compile(r"""["`\xab\u2018\u201c]|(?<!\w)'|<(?!think)\w{1,20}>""")
_CLOSING_MARK = re.compile(r"""["`\xbb]|'(?!\w)|</\w{1,20}>""")


class Quotations:
    """A quotation keeps to one line, so that a stray mark cannot hide what follows. A whole reply is no quotation."""

    def __init__(self, text: str, preceding: str = "") -> None:
        self._text, self._preceding = text, preceding
        self._spans = [match.span() for match in _QUOTATION.finditer(text) if len(match[0]) < len(text)]

    def hold(self, start: int, end: int) -> bool:
        """Whether one quotation begins before this part of the text, and holds all of it."""
        before = bisect_right(self._spans, (start, 0))
        return before > 0 and end <= self._spans[before - 1][1]

    def may_hold(self, start: int, end: int) -> bool:
        """Whether there are marks on both sides. A quoted text may have lines and marks of its own."""
        first, last = self._outer_marks
        return first < start and end <= last

    @cached_property
    def _outer_marks(self) -> tuple[int, int]:
        whole = f"{self._preceding}\n{self._text}"
        first = _OPENING_MARK.search(whole)
        last = max((mark.start() for mark in _CLOSING_MARK.finditer(self._text)), default=-1)
        return (first.start() if first else len(whole)) - len(self._preceding) - 1, last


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
