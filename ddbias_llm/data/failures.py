"""Notices of a failed or repeated call, which a harness may store where the judge's reply belongs.

A judge may well write about errors and timeouts. So a notice must be a clause by itself, as "Rate limit exceeded" is,
and not the subject of one, as in "Rate limit errors are not handled".
"""

import re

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
