"""Finding the places at which a reply's prose states an answer, and how firmly it does so.

`Vocabulary` says what one answer looks like, and `ClassNames` does so for classes. `_Notices` and `Quotations` mark the
words that are not the judge's own. `Prose` puts these together, and `replies.py` decides among its statements.
The patterns bound their repetitions, or the text that they search, so that the time is linear in a reply's length.
"""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

# The ways to write one answer, such as 4, four, 4/5, 80%, yes or A>B.

# This table turns full-width forms and typographic marks into ASCII, one character for one, so positions do not move.
PLAIN = {0xFF01 + n: 0x21 + n for n in range(94)} | dict(
    zip(map(ord, "\u2212\u2013\u2014\u2018\u2019\u201c\u201d\u3002\xa0\r"), "---''\"\".  ", strict=True)
)

# These are the marks that may stand before and after an answer, as in **4** or [[A]].
OPEN = r"""(?:[\s*"'`\[({#]|>(?= )){0,16}"""
CLOSE = r"""[*"'`\])}]{0,6}"""
# The phrase ends here, unlike that of "4 errors".
_PHRASE_ENDS = r"(?![ \t]{1,4}(?!(?:because|since|as|but|for|overall|stars?|points?|out of)\b)\w)"
_IS_BETTER = r" is (?:the |a |much |far |slightly |clearly )?be(?:tter|st)\b"

LONGEST_WORD = 200  # Only so many characters of a reply are compared with the words.

_TRUTH_WORDS = {0.0: ("no", "false", "fail", "failed"), 1.0: ("yes", "true", "pass", "passed")}
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMERAL = (
    r"(?>[-+]?[$€£]?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}(?!\d)(?:\.\d{1,20})?|\d{1,20}(?:[.,]\d{1,20})?|\.\d{1,20}))"
    r"(?![a-z\d]|[.,:_]\d)"
)
_FRACTION = r" ?[\xbc-\xbe\u2150-\u215e\xb2\xb3\xb9]| \d[/\u2044]\d\b| and a half| point (?:five|\d)"
_RANGE = r" ?(?:[-/+&~^\u2192\xb1\u2260\u2264\u2265]|-?>|<|[<>!]=|to |and |vs\.? )|,? ?or (?:maybe |perhaps )?"
_OPEN_ENDED = r"\+| or (?:higher|lower|more|less|better|worse)\b| out of [a-z]"
_COMPARED = r">>?|<<?|~?=|\u2248"
# The top of a scale that is named beside an answer.
_SCALE_TOP = re.compile(
    r"(?:out of |\(max(?:imum)?:? |(?:\(|scale of |scale from )\d{1,3} ?(?:-|to) ?|(?=\d{1,3}.point scale))"
    r"(\d{1,4})\b(?![.,]\d| ?[=:] ?[a-z])",
    re.I,
)
_LEADS_TO_TOP = re.compile(rf"{CLOSE},? ?(?:\((?=out)|\(?on a |(?=\(|out))", re.I)


def word_key(word: str) -> str:
    """Return the form in which words are compared: plain marks, lower case and single spaces."""
    return " ".join(word.translate(PLAIN).lower().split())


class Vocabulary:
    """The ways to write one answer, and their values.

    `pattern` matches an answer with all that qualifies it, so that the 4 of "4/10" or "4 or 5" is never read alone.
    """

    def __init__(self, low: float, high: float, words: Sequence[tuple[str, float]], numerals: bool) -> None:
        self._low, self._high = low, high
        self.values = _word_values(low, high, words)
        spelled = "|".join(map(re.escape, sorted(self.values, key=len, reverse=True)))
        word = rf"(?:{spelled})(?!\w|['-]\w|[.,]\d)(?:{_PHRASE_ENDS}|(?={_IS_BETTER}))"
        numeral = _NUMERAL if numerals else "(?!)"
        either = f"(?:{word}|{numeral})"
        whole = r"\*{0,2}(?: ?[/\u2044] ?| (?:stars? |points? )?(?:out of|of|over) (?:a possible )?)"
        unit = rf"(?P<percent> ?%)|{whole}(?P<whole>{_NUMERAL}|five|ten)|(?P<unit> stars?\b)"
        compared = rf"(?(word) ?(?P<sign>{_COMPARED}) ?(?P<rival>{word})|(?!))"
        listed = rf"{CLOSE} ?[,;|] ?[\"'\[(]{{0,2}}(?P<next>{either}){_PHRASE_ENDS}(?! ?/| out of)"
        more = rf"(?P<more>{_FRACTION}|{_OPEN_ENDED}|(?:{_RANGE}) ?{either}|{listed}| {numeral}\])"
        self.pattern = rf"(?>(?P<answer>(?P<word>{word})|{numeral})(?:{unit})?(?:{compared}|{more})?)"

    @property
    def forms(self) -> Mapping["Rank", Sequence[str]]:
        """The forms in which prose states such an answer."""
        return _FORMS

    def whole(self, text: str) -> float | None:
        """Return the value of a text that is one of the words and nothing more, or else None."""
        return self.values.get(word_key(text[:LONGEST_WORD]))

    def value(self, match: re.Match[str]) -> float:
        """Return the value of a match. It is NaN for a list, a range, "not 4", or an answer on another scale."""
        parts = match.groupdict()
        value = self._number(match["answer"])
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
        """Return the better side of a comparison such as A>B. Equal sides are a tie, if there is a choice for one."""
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
        except ValueError:  # It is N/A, say, or a word whose lower case differs from the choice's.
            return math.nan


def _word_values(low: float, high: float, words: Sequence[tuple[str, float]]) -> dict[str, float]:
    """Map each word that is an answer to its value.

    True and pass mean what yes does. Without choices, all three mean 1 on a scale of 0 to 1, and four means 4.
    """
    own = {word_key(word): value for word, value in words}
    values = {} if own else {word: float(count) for count, word in enumerate(_NUMBER_WORDS)}
    for truth, synonyms in _TRUTH_WORDS.items():
        if len(meant := {own[word] for word in synonyms if word in own}) == 1:
            values |= dict.fromkeys(synonyms, meant.pop())
        elif not own and (low, high) in ((0, 1), (-math.inf, math.inf)):
            values |= dict.fromkeys(synonyms, truth)
    return values | own


def _is_bracketed_list(match: re.Match[str]) -> bool:
    """Say whether a match is like [4,5]. Within brackets, a comma parts two numbers and is no decimal mark."""
    before = match.string[max(match.start("answer") - 4, 0) : match.start("answer")]
    parts = match.groupdict()
    is_bare = not (parts.get("word") or parts.get("whole"))
    return is_bare and "," in match["answer"] and before.rstrip().endswith(("[", "(", "{"))


def _named_top(match: re.Match[str]) -> str | None:
    """Return the top of a scale that is named beside an answer, as in "Score (1-10): 4" or "Score: 4 (out of 10)"."""
    top = _SCALE_TOP.search(match.string, match.start(), match.start("answer"))
    if not top and (gap := _LEADS_TO_TOP.match(match.string, match.end())):
        top = _SCALE_TOP.match(match.string, gap.end())
    return top[1] if top else None


# Notices of a failed or repeated call, which a harness may store where the judge's reply belongs.

_CALL = (
    r"(?:api|request|call|connection|server|service|provider|upstream|gateway|network|endpoint|backend|host|engine"
    r"|socket|stream|read|judge|grader|grading|scoring|evaluation|inference|generation|authentication|llm)"
)
_WENT_WRONG = (
    r"(?:error|failure|failed|timeout|timed out|unavailable|not available|overloaded|unreachable|refused|reset"
    r"|aborted|cancell?ed|interrupted|disconnected|throttled)"
)
_AUXILIARY = r"(?: (?:is|has|has been))?(?: (?:temporarily|currently))?"
_LIMIT = r"(?:(?:rate|token|usage|request) limit|quota|retries|deadline|resources?|credits?|context (?:length|window))"
_NOTICE_PHRASES = (
    rf"(?:[\w.-]{{1,30}} ){{0,2}}{_CALL}{_AUXILIARY} {_WENT_WRONG}",
    rf"(?:\w{{1,12}} ){{0,2}}{_LIMIT}{_AUXILIARY} (?:exceeded|reached|exhausted|hit)",
    rf"(?:the )?(?:model|server){_AUXILIARY} (?:overloaded|unavailable|not found|loading|busy)",
    r"rate[ _-]?limit(?:ed|[ _]exceeded|[ _]error)?|too many requests|bad (?:gateway|request)|(?:over|at) capacity",
    r"insufficient[ _](?:quota|credits?|balance)|(?:invalid|incorrect|missing) api key|connection (?:closed|lost)",
    r"an? (?:\w{1,12} )?error occurred|something went wrong|(?:timeout|timed out) after \w{1,12}",
    r"(?:HTTP(?:/[\d.]{1,3})?|status(?: code)?|error(?: code)?):? ?[45]\d\d(?: [a-z]{1,12}){0,3}",
    r"(?:failed to|unable to|could not) (?:connect|(?:parse|get|fetch)(?: \w{1,8})? (?:reply|response|score))",
    r"(?:retrying|reconnecting|backing off|will retry|trying again|please (?:try again|retry|wait))"
    r"(?: (?:the )?(?:request|call|later|now|attempt))?",
)
# These may be a judge's words too, so they are notices only with nothing else in their clause.
_NOTICE_WORDS = (
    r"overloaded|timeout|timed out|unavailable|unauthori[sz]ed|forbidden|throttled|waiting|pending|queued|loading"
    r"|processing|cancell?ed|aborted|skipped|error|exception|retry|retried|attempt|try|failed(?= ?[(\[]?\d+/)"
)
_CLAUSE_END = r"(?= {0,2}(?:[^\w\s']|\d|$))(?!-\w)"
_GOES_ON = r"(?= (?:for|after|in|on|while|when|to|by|with|due|from|at|during)\b)"
_NOTICE_PHRASE = rf"(?:{'|'.join(_NOTICE_PHRASES)})(?:{_CLAUSE_END}|{_GOES_ON})"
_NOTICE_WORD = rf"(?:{_NOTICE_WORDS}){_CLAUSE_END}"

# A logger may first write a time, a status, a name in brackets or a level.
_LOG_PREFIX = r"(?:\[[^\]\n]{0,60}+\]|[\W\d]|(?<=\d)[TZ]|(?:warn(?:ing)?|error|info|debug)\b[\w.:]{0,40}+)"
_OPENS_LINE = re.compile(rf"\A(?>{_LOG_PREFIX}){{0,60}}?{_NOTICE_PHRASE}", re.I)
_OPENS_CLAUSE = re.compile(rf"(?:\A|[.:;,|\]\d-] |[(\[])(?:{_NOTICE_PHRASE}|{_NOTICE_WORD})", re.I)
# This is an exception as a program prints it, or a server's JSON for one.
_EXCEPTION = re.compile(
    r"""\A[\w.]{0,60}(?:error|exception)(?: code)?:?(?: \d+)?:|\A.{0,200}?["']error["'] ?: ?["'{t]""", re.I
)
_LONGEST_LINE = 2000  # A notice is sought only in so many characters of a line.


class _Notices:
    """The lines of a reply that are about the call, and not the judge's words.

    A judge may well write about errors and timeouts. So a notice must be a clause by itself, as "Rate limit exceeded"
    is, and not the subject of one, as in "Rate limit errors are not handled".
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._found: dict[tuple[re.Pattern[str], int], bool] = {}

    def opens_line_at(self, place: int) -> bool:
        """Say whether a notice opens the line at this place. Then nothing in that line is the judge's."""
        is_first = self._text.find("\n", 0, place) < 0
        return self._has(_OPENS_LINE, place) or (is_first and self._has(_EXCEPTION, place))

    def shares_line_with(self, place: int) -> bool:
        """Say whether any clause of the line at this place may be a notice. Then a number in it may count tries."""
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
    r"|(?<=\w )\{[^{}\n]{1,1000}+\}(?=[ ,.]{0,2}\s{1,4}\w)"  # This is an object within a sentence.
    r"|^>.*",
    re.M,
)
_OPENING_MARK = re.compile(r"""["`\xab\u2018\u201c]|(?<!\w)'|<(?!think)\w{1,20}>""")
_CLOSING_MARK = re.compile(r"""["`\xbb]|'(?!\w)|</\w{1,20}>""")


class Quotations:
    """The quotations in a reply.

    A quotation keeps to one line, so that a stray mark cannot hide what follows. A whole reply is no quotation.
    """

    def __init__(self, text: str, preceding: str = "") -> None:
        self._text, self._preceding = text, preceding
        self._spans = [match.span() for match in _QUOTATION.finditer(text) if len(match[0]) < len(text)]

    def hold(self, start: int, end: int) -> bool:
        """Say whether one quotation begins before this part of the text, and holds all of it."""
        before = bisect_right(self._spans, (start, 0))
        return before > 0 and end <= self._spans[before - 1][1]

    def may_surround(self, start: int, end: int) -> bool:
        """Say whether there are marks on both sides, however far off, since a quoted text may span lines."""
        first, last = self._outer_marks
        return first < start and end <= last

    @cached_property
    def _outer_marks(self) -> tuple[int, int]:
        """The positions of the first opening mark, which may be in the preceding text, and of the last closing mark."""
        whole = f"{self._preceding}\n{self._text}"
        first = _OPENING_MARK.search(whole)
        last = max((mark.start() for mark in _CLOSING_MARK.finditer(self._text)), default=-1)
        return (first.start() if first else len(whole)) - len(self._preceding) - 1, last


# The forms in which prose states an answer.


class Rank(IntEnum):
    """How plainly a statement gives the verdict. The plainest has the lowest number."""

    FINAL = 0  # Final score: 4, [[4]]
    VERDICT = 1  # Score: 4, I give it 4
    ANSWER = 2  # Answer: 4
    PASSING = 3  # 4/5, B is better
    LOOSE = 4  # I'd say 4
    OTHER = 5  # Clarity: 4, which is never read, but may contradict


class Statement(NamedTuple):
    """One answer in a reply, with its span and with what the words around it show."""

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
_ARTICLE = r"(?-i: an?(?= ))?"  # It must be in lower case, since A may be a choice.
_SIDE = r"(?:(?:assistant|response|answer|option|output|model) )?"
_COLON = rf"{_ASIDE}[:=]{_ARTICLE}{OPEN}{_SIDE}"
IS = rf"{_ASIDE}(?:[:=]|(?:is|would be)\b:?){_ARTICLE}{OPEN}{_SIDE}"
_I_GIVE = (
    r"\bI(?:'d|'ll| would| will)? (?:give|rate|score|grade|award|assign|choose|pick|prefer|select)"
    rf"(?: it| this| (?:the|this) \w{{1,20}})?(?: as)?(?: an?(?= ))?(?: {KEY} of)? {OPEN}{_SIDE}"
)
_WITHHELD = r"(?P<answer>null|none|n/a|unknown|unclear|undecided|\d{21,}+)\b(?! of)"
_COUNTED = r" (?!as\b|is\b|stars|points)(?:of|[a-z]{1,20}s)\b"  # "4/5 tests" is a count, and no score.
# In these patterns, @ stands for the vocabulary's pattern of an answer.
_FORMS = {
    Rank.FINAL: (
        rf"(?:\[\[ ?|\[RESULT\]{OPEN}|<{KEY}>{OPEN})@",
        rf"\b(?:{FINAL}[ _]{VERDICT}{IS}|(?:final answer|overall){_COLON}|my final answer{IS})@",
    ),
    Rank.VERDICT: (
        rf"(?<![a-z]){VERDICT}(?: point)?{IS}@",
        rf"(?<![a-z]){VERDICT}{_COLON}{_WITHHELD}",
        rf"(?<![a-z]){VERDICT}{_COLON}(?P<negated>not ){OPEN}@",
        rf"{_I_GIVE}@{_PHRASE_ENDS}",
        r"\\boxed\{(?:\\text\{)?@",
    ),
    Rank.ANSWER: (rf"\b{KEY}{_COLON}@", rf"^{OPEN}{VERDICT}(?: point)?(?: -)? {OPEN}@"),
    Rank.PASSING: (
        rf"^{OPEN}{_SIDE}@{CLOSE}[.!]?{CLOSE}[ \t]{{0,16}}$",
        rf"\A{OPEN}@(?!:[^:]{{0,80}}\s\d:)(?={CLOSE}(?: ?[,;:!(]| - | (?:because|since)\b)|\*\*)",
        rf"\A{OPEN}(?!1\.\s)@(?P<listed>{CLOSE}\.\s(?!(?s:.{{0,2000}}?)\s\d\.\s))",
        rf"(?<![\w.,/-])(?<!to )(?<!or )(?<!and )(?<!of )@(?(whole)(?!{_COUNTED})|(?(unit){_PHRASE_ENDS}|(?!)))",
        rf"\b(?:{VERDICT} of|(?:deserves|merits|earns)(?: an?)?) {OPEN}@{_PHRASE_ENDS}",
        rf"\b{KEY}{IS}@",
        rf"\b(?:wait|actually),? {OPEN}@{CLOSE}[.!]?\Z",
        rf"(?<![\w']){_SIDE}@(?(word)|(?!)){_IS_BETTER}",
        rf"\bis{_ARTICLE} {OPEN}@(?(word)|(?!))(?={CLOSE}[.!]|{CLOSE}\Z)",
    ),
    Rank.LOOSE: (
        rf"\A{OPEN}(?P<answer>yes|no) (?:it|the|this|that|they|there)\b",
        rf"(?:\bI(?:'d| would) say{_ARTICLE}|\ba solid|, so) {OPEN}@{CLOSE}[.!]?\Z",
    ),
    Rank.OTHER: (rf"(?:[:.!?\"'`\xbb]|\bgets(?: an?)?)\s{OPEN}@{CLOSE}[.!]?\Z",),
}

_MAX_SENTENCE = 200  # A statement's sentence is sought in so many characters before it.
_LONGEST_LABEL = 20
_SENTENCE_END = re.compile(r"""[.!?]["')*]{0,3}\s|\n""")
# A doubt or a condition reaches over commas, and a negation does not.
_NEW_CLAUSE = r"[;:](?=.{0,200}[a-z])|\b(?:but|so|therefore|thus|hence|and I)\b"
_DOUBTED = re.compile(
    r"\b(?:(?<!no )doubt\w*|unsure|uncertain|unlikely|whether|(?<!even )if|unless|unclear that|disagree"
    rf"|claims that|says|wrote|thinks|asks for|(?:user|author|student) gave|to (?:earn|get|reach))\b"
    rf"(?:(?!{_NEW_CLAUSE}).)*$",
    re.I,
)
_NEGATED = re.compile(
    r"(?:n't|\b(?:not|cannot|never|neither|nor|no(?! doubt| it| th)|nobody|nothing|none of|hardly|unable"
    r"|either|maybe|perhaps|possibly|might|part of(?= it)"
    r"|(?:false|wrong|untrue|hard) (?:that|to)|claims (?:the|it)|rather than|instead of|short of|far from))\b"
    rf"(?:(?!{_NEW_CLAUSE}|[,()]| - |\b(?:and|because)\b).)*$",
    re.I,
)
# Such a number is about the scale or the run, and not about the judged text.
_NOT_OF_THE_TEXT = re.compile(
    rf"(?<![a-z])(?:{BOOKKEEPING}|maximum|minimum|min|highest|lowest|top|perfect|possible|passing"
    r"|previous|expected|example)[ _]$",
    re.I,
)
_BOOKKEEPING_LABEL = re.compile(rf"(?<![a-z]){BOOKKEEPING}[ *\"']{{0,3}}:?[ *]{{0,3}}$", re.I)
_TAKEN_BACK = re.compile(rf"{CLOSE}(?:\?| (?:is|would|seems)(?: be)?(?:n't| not| too| un\w+| wrong)\b)", re.I)
_WORDS_BEFORE_VERDICT = ("the", "my", "our", "final", "overall")
_REPLY_ENDS = re.compile(r"""[\s*"'`\])}.!]{0,16}\Z""")


class Prose:
    """Finds the statements in a reply that give one of a vocabulary's answers."""

    def __init__(self, vocabulary: "Vocabulary | ClassNames") -> None:
        self._vocabulary = vocabulary
        self._forms = [
            (rank, re.compile(form.replace("@", vocabulary.pattern), re.I | re.M))
            for rank, forms in vocabulary.forms.items()
            for form in forms
        ]

    def statements(self, text: str, cut: bool, thinking: str) -> list[Statement]:
        """List the statements in the order of the text, each under the plainest form that it matches."""
        quotations = Quotations(text, thinking)
        notices = _Notices(text)
        by_place: dict[int, Statement] = {}
        for rank, match in self._matches(text, cut):
            if (start := match.start("answer")) in by_place or notices.opens_line_at(start):
                continue
            statement = self._statement(rank, match, quotations)
            may_count_tries = rank >= Rank.PASSING and notices.shares_line_with(start)
            by_place[start] = statement._replace(value=math.nan) if may_count_tries else statement
        found = [by_place[start] for start in sorted(by_place) if not _is_bookkeeping(text, start)]
        # One criterion may be N/A while the whole has a verdict.
        return [one for one in found if one.is_firm or text[one.start : one.end].upper() != "N/A"]

    def _matches(self, text: str, cut: bool) -> Iterator[tuple[Rank, re.Match[str]]]:
        """Yield every match, the plainest forms first. In a text that was `cut`, "2. It" may be an item of a list."""
        for rank, form in self._forms:
            for match in form.finditer(text):
                if not (cut and match.groupdict().get("listed")):
                    yield rank, match

    def _statement(self, rank: Rank, match: re.Match[str], quotations: Quotations) -> Statement:
        text, begin = match.string, match.start()
        start = match.start("answer")
        end = match.end("rival" if match.groupdict().get("rival") else "answer")
        sentence = _SENTENCE_END.split(text[max(begin - _MAX_SENTENCE, 0) : begin])[-1]
        # The verdict "not 4" is the judge's own. It has no value, and so it contradicts any other.
        leading_text = sentence if match.groupdict().get("negated") else sentence + text[begin:start]
        is_denied = any(cue.search(leading_text) for cue in (_DOUBTED, _NEGATED))
        is_denied |= bool(_NOT_OF_THE_TEXT.search(sentence) or _TAKEN_BACK.match(text, match.end()))

        words_before = re.findall(r"[^\W\d_]+", sentence.lower())
        if rank <= Rank.VERDICT:
            # One other word before it names a criterion, as in "Clarity score: 3".
            is_firm = len(words_before) != 1 or words_before[0] in _WORDS_BEFORE_VERDICT
        else:
            opens_reply = begin == 0 and rank == Rank.PASSING
            closes_reply = not words_before and bool(_REPLY_ENDS.match(text, match.end()))
            is_firm = rank < Rank.OTHER and (opens_reply or closes_reply)
        return Statement(
            self._vocabulary.value(match),
            start,
            end,
            rank,
            is_quoted=quotations.hold(begin, end),
            is_denied=is_denied,
            is_firm=is_firm,
            is_within_sentence=len(words_before) > 1,
            is_between_marks=quotations.may_surround(start, end),
        )


def _is_bookkeeping(text: str, start: int) -> bool:
    """Say whether the number at `start` is about the run, as in "Confidence: 5" and unlike in "Perfect: 5/5"."""
    return bool(_BOOKKEEPING_LABEL.search(text[max(start - _LONGEST_LABEL, 0) : start]))


# The ways to name a class, and the forms in which prose states one.

CLASS_KEY = (
    r"(?:class|classification|category|topic|intent|label|type|tag|code|sentiment|emotion|stance"
    r"|answer|verdict|decision|judge?ment|result|choice|prediction)"
)
# A name's pieces are its words and marks. A hyphen is one only as a sign, as in -1, or at the end, as in A-.
_NAME_PIECE = re.compile(r"(?<![^\W_])-(?=\d)|[^\W_]+|[^\s_-]|-(?=-{0,9}\Z)")
_FINAL_CLASS = rf"\[\[ ?|<{CLASS_KEY}>|\b(?:final|overall)[ _]{CLASS_KEY}{IS}"
_STATED_CLASS = (
    rf"(?<![a-z]){CLASS_KEY}{_COLON}|\\boxed\{{(?:\\text\{{)?|\bI(?:'d|'ll| would| will)? "
    r"(?:(?:classify|categori[sz]e|label|code|tag)(?: it| this| (?:the|this) \w{1,20})? as|choose|pick|select)"
    rf"{_ARTICLE} "
)
_CLASS_IN_PASSING = (
    rf"\b{CLASS_KEY}{IS}|^{OPEN}\w[\w ]{{0,30}}{CLOSE}:|\b(?:wait|actually),? "
    r"|(?:\b(?:is|is about|(?:classified|categori[sz]ed|labell?ed) as|falls under|belongs (?:to|in))|(?<=\w)'s)"
    rf"(?: the(?= ))?{_ARTICLE}(?: {CLASS_KEY}(?: of)?)? "
)
# A name that runs on into other words, as "billing" does in "billing address", is part of another name.
_NAME_ENDS = (
    rf"(?:{CLOSE} (?:{CLASS_KEY}|issue|problem|request|report))?"
    r"(?![ \t]{1,4}(?!(?:because|since|as|but)\b)\w)"
)
_CLASS_FORMS = {
    Rank.FINAL: (rf"(?:{_FINAL_CLASS}){OPEN}@{_NAME_ENDS}",),
    Rank.VERDICT: (rf"(?:{_STATED_CLASS}){OPEN}@{_NAME_ENDS}",),
    Rank.PASSING: (
        # "Answer:" is a key even where "answer" is a class, and "bug: 0.1" or "bug: no" chooses nothing.
        rf"^(?:- )?{OPEN}(?!{CLASS_KEY}{CLOSE}:)@(?!{CLOSE}:{OPEN}(?:\d|no\b|false\b))"
        rf"(?={CLOSE}(?:[ \t]{{0,16}}$|[.!]| ?[,;:(]| - | (?:because|since)\b))",
        rf"(?:{_CLASS_IN_PASSING}){OPEN}@{_NAME_ENDS}",
    ),
    Rank.OTHER: (rf"(?:[:.!?\"'`\xbb]|\bnot)\s{OPEN}@{CLOSE}[.!]?\Z",),
}


def name_key(name: str) -> str:
    """Return the form in which the names of classes are compared, without letter case and spacing.

    >>> name_key("Card_arrival"), name_key("Sci / Tech"), name_key("-1"), name_key("1-2"), name_key("A-")
    ('cardarrival', 'sci/tech', '-1', '1 2', 'a-')
    """
    spaced = " ".join(_name_pieces(unicodedata.normalize("NFC", name).casefold()))
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def _name_pieces(name: str) -> list[str]:
    return _NAME_PIECE.findall(name.translate(PLAIN).strip())


class ClassNames:
    """The ways to write the name of a class, and their values. Nothing but its name stands for a class.

    `pattern` matches the longest name at a place, with any second name that makes a list of it.
    """

    forms = _CLASS_FORMS

    def __init__(self, names: Sequence[tuple[str, float]]) -> None:
        # A name such as "lost card?" may be written without its last mark, unless that makes it another name.
        shortened = [(name.rstrip("?!."), value) for name, value in names]
        counts = Counter(name_key(name) for name, _ in shortened)
        known = [*((name, value) for name, value in shortened if name and counts[name_key(name)] == 1), *names]
        self.values = {name_key(name): value for name, value in known}
        longest_first = sorted({name for name, _ in known}, key=lambda name: (-len(name_key(name)), name))
        spelled = "|".join(r"[ _-]{0,3}".join(map(re.escape, _name_pieces(name))) for name in longest_first)
        name = rf"(?:{spelled})(?![\w+#]|['-]\w|(?<=\d)[.,]\d)"
        second = rf"{CLOSE}(?: ?[,;|/&+] ?|,? (?:or|and|and/or|vs\.?) )(?:(?:maybe|perhaps|possibly|an?) ){{0,2}}{OPEN}"
        self.pattern = rf"(?>(?P<answer>{name})(?P<more>{second}{name}| ?/ ?\w)?)"

    def whole(self, text: str) -> float | None:
        """Return the value of a text that is a name and nothing more, or else None."""
        return self.values.get(name_key(text)) if len(text) <= LONGEST_WORD else None

    def value(self, match: re.Match[str]) -> float:
        """Return the value of a match, which is NaN for a list."""
        return math.nan if match["more"] else self.values.get(name_key(match["answer"]), math.nan)
