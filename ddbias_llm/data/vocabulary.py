"""What one answer looks like in a reply, and its value: 4, four, 4/5, 80%, yes or A>B."""

import math
import re
from collections.abc import Sequence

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
