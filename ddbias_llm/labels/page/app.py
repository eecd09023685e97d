"""What the page shows and offers, and the requests that its script makes.

The handlers are coroutines that never wait, so they run one at a time, as the desk needs.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Request, Response, status
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, StrictFloat, StringConstraints
from starlette.types import ASGIApp

from ddbias_llm.data.answers import MAX_DIGITS, Choices, Classes, Scale
from ddbias_llm.data.sides import check_sides
from ddbias_llm.data.statements import word_key
from ddbias_llm.errors import InputError
from ddbias_llm.labels.blind_sheet import asked_answers
from ddbias_llm.labels.filled import Entry, Label
from ddbias_llm.labels.page.desk import Desk
from ddbias_llm.web import guard

KEYS = "1234567890acdefghijklm"  # The page itself uses b, n, r and s.
MAX_BUTTONS = 21  # of a scale; on a finer one the number is only typed
TIE = 0.5
# How a pair's buttons grade the lead, by how many of them favour one side.
DEGREES = {1: ["better"], 2: ["better", "much better"], 3: ["slightly better", "better", "much better"]}

STATIC = Path(__file__).with_name("static")
ASSETS = {"page.css": "text/css"} | dict.fromkeys(["page.js", "server.js", "text.js", "view.js"], "text/javascript")
MAX_REQUEST_BYTES = 100_000
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Buttons:
    """The labels that a rater can give, their buttons and keys, and how a swapped pair's label is turned back."""

    space: Scale | Choices
    is_pair: bool  # Then a high value favours the second text.

    def __post_init__(self) -> None:
        if self.is_pair and isinstance(self.space, Choices):
            values = {round(value, MAX_DIGITS) for value in self.space.numbers}
            if values != set(map(self._mirrored, values)):
                raise InputError(
                    "Pairs are shown in either order, so each of the --choices needs an opposite, "
                    "as in A=0,tie=0.5,B=1."
                )

    def for_page(self) -> dict[str, Any]:
        """Return the buttons, and the ends of the scale if its numbers are typed since they have no keys."""
        labels = list(self._values)
        if isinstance(self.space, Choices) or (self.is_pair and len(labels) <= MAX_BUTTONS):
            return {"buttons": self._buttons(labels, KEYS), "typed": None}
        if all(label in range(10) for label in labels):
            return {"buttons": self._buttons(labels, list(map(str, labels))), "typed": None}
        buttons = self._buttons(labels, "") if len(labels) <= MAX_BUTTONS else []
        return {"buttons": buttons, "typed": {"low": self.space.low, "high": self.space.high, "is_pair": self.is_pair}}

    def offered(self, label: Label) -> Label | None:
        """Return a label as the page offers it, or None if it is not one of the page's."""
        if isinstance(self.space, Scale):
            return label if not isinstance(label, str) and self.space.low <= label <= self.space.high else None
        if label in self._values:
            return label
        value = self.space.read(label) if isinstance(label, str) else None
        return None if value is None else self.space.write(value)

    def turned(self, labels: Mapping[str, Label], is_swapped: bool) -> dict[str, Label]:
        """Return what these labels would be in the other order of the texts, if those were swapped."""
        return {name: self._opposite(label) if is_swapped else _plain(label) for name, label in labels.items()}

    @cached_property
    def _values(self) -> dict[Label, float]:
        """The labels that are offered, with their values. A pair's are in order, with one label for each value."""
        if isinstance(self.space, Scale):
            return {_plain(number): number for number in self.space.numbers}
        if self.is_pair:
            return {self.space.write(value): value for value in self.space.numbers}
        return dict(self.space.values)

    def _opposite(self, label: Label) -> Label:
        if isinstance(self.space, Choices):
            return self.space.write(self._mirrored(self._values[label]))
        return _plain(self._mirrored(float(label)))

    def _mirrored(self, value: float) -> float:
        return round(self.space.low + self.space.high - value, MAX_DIGITS)

    def _buttons(self, labels: Sequence[Label], keys: Sequence[str]) -> list[dict[str, Any]]:
        captions = _pair_captions(len(labels)) if self.is_pair else list(map(str, labels))
        key_of = dict(zip(labels, keys, strict=False))
        return [
            {"label": label, "caption": caption, "key": key_of.get(label)}
            for label, caption in zip(labels, captions, strict=True)
        ]


@dataclass(frozen=True)
class ClassButtons:
    """The same for classes, which have no opposites. Where they are too many for keys, raters type to find one."""

    names: Sequence[str]

    def for_page(self) -> dict[str, Any]:
        has_keys = len(self.names) <= len(KEYS)
        key_of = dict(zip(self.names, KEYS if has_keys else "", strict=False))
        buttons = [{"label": name, "caption": name, "key": key_of.get(name)} for name in self.names]
        return {"buttons": buttons, "typed": None, "searched": not has_keys}

    def offered(self, label: Label) -> Label | None:
        if not isinstance(label, str) or label in self.names:
            return label if label in self.names else None
        return next((name for name in self.names if word_key(name) == word_key(label)), None)

    def turned(self, labels: Mapping[str, Label], is_swapped: bool) -> dict[str, Label]:
        return dict(labels)


def make_buttons(
    scale: tuple[float, float] | None, step: float | None, choices: Any, classes: Any, is_pair: bool
) -> Buttons | ClassButtons:
    """Offer the labels that are asked for. Pairs on a scale from 0 to 1 get a win, a tie and a loss."""
    if is_pair and step is None and scale == (0, 1):
        step = TIE
    answers = asked_answers(scale, step, choices, classes)
    assert answers
    if is_pair and isinstance(answers, Choices):
        check_sides(answers, has_values=isinstance(choices, Mapping), for_buttons=True)
    return ClassButtons(list(map(str, answers.listed))) if isinstance(answers, Classes) else Buttons(answers, is_pair)


class Visit(BaseModel):
    rater: Annotated[str, StringConstraints(strip_whitespace=True, max_length=80)]
    task: str = ""  # the version of the task that the page shows
    tab: Annotated[str, StringConstraints(max_length=80)] = ""
    id: str | None = None  # of the row that the request is about


class Answer(Visit):
    replaces: str | None = None  # the version of the rater's earlier answer that the page shows
    labels: dict[str, StrictFloat | str] = {}  # for the texts in the order in which they were shown
    skip: Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)] = ""
    note: Annotated[str, StringConstraints(strip_whitespace=True, max_length=10_000)] = ""


@dataclass(frozen=True)
class Labelling:
    """What the raters are asked, and the desk that hands them the rows."""

    desk: Desk
    buttons: Buttons | ClassButtons
    criteria: Sequence[str]
    rubric: str

    def __post_init__(self) -> None:
        for entry in self.desk.entries:
            for label in entry.labels.values():
                if self.buttons.offered(label) is None:
                    raise InputError(
                        f"{self.desk.path}, line {entry.line} has the label {label!r}, which this command does not "
                        "offer. Give the --scale, --choices or --classes that its raters had, or another --output."
                    )

    @cached_property
    def task(self) -> dict[str, Any]:
        """What the page asks. Its `version` changes with that, and with the file to which the answers go."""
        asked = {"rubric": self.rubric, "criteria": self.criteria, **self.buttons.for_page()}
        described = json.dumps([asked, str(self.desk.path.resolve())])
        return asked | {"version": blake2b(described.encode(), digest_size=8).hexdigest()}

    def admit(self, visit: Visit) -> None:
        """Refuse a page that shows another task, as one may after a restart, and a rater without a name."""
        if visit.task != self.task["version"]:
            raise HTTPException(status.HTTP_412_PRECONDITION_FAILED, "The task has changed. Reload the page.")
        if not any(map(str.isalnum, visit.rater)):
            raise HTTPException(status.HTTP_422_UNPROCESSABLE_CONTENT, "A name needs a letter or a digit.")

    def next_row(self, visit: Visit) -> dict[str, Any]:
        on_screen = self.desk.rows.position_of.get(visit.id or "")
        return self._screen(visit.rater, self.desk.next_row(visit.rater, visit.tab, on_screen))

    def earlier_row(self, visit: Visit) -> dict[str, Any]:
        position = self._position(visit.id)
        if not self.desk.entry(visit.rater, position):
            raise HTTPException(status.HTTP_404_NOT_FOUND, "You have not answered that row.")
        return self._screen(visit.rater, position)

    def save(self, answer: Answer) -> None:
        """Save an answer, unless it would replace one that its page has not shown."""
        position = self._position(answer.id)
        asked = [] if answer.skip else self.criteria
        are_offered = all(self.buttons.offered(label) == label for label in answer.labels.values())
        if set(answer.labels) != set(asked) or not are_offered:
            problem = "The labels are not among those that are asked for. Reload the page."
            raise HTTPException(status.HTTP_422_UNPROCESSABLE_CONTENT, problem)
        is_swapped = self.desk.rows.is_swapped(answer.id or "", answer.rater)
        labels = self.buttons.turned({name: answer.labels[name] for name in asked}, is_swapped)
        if earlier := self.desk.entry(answer.rater, position):
            if (earlier.labels, earlier.skip, earlier.note) == (labels, answer.skip, answer.note):
                return
            if answer.replaces != _version(earlier):
                problem = "This row has another answer under your name, perhaps from another window."
                raise HTTPException(status.HTTP_409_CONFLICT, problem)
        try:
            self.desk.save(answer.rater, position, labels, answer.skip, answer.note, is_swapped)
        except OSError as error:
            problem = f"The file of labels cannot be written: {error.strerror}."
            raise HTTPException(status.HTTP_507_INSUFFICIENT_STORAGE, problem) from error

    def _position(self, row_id: str | None) -> int:
        if row_id not in self.desk.rows.position_of:
            raise HTTPException(status.HTTP_404_NOT_FOUND, "This row is no longer to be labelled. Reload the page.")
        return self.desk.rows.position_of[row_id]

    def _screen(self, rater: str, position: int | None) -> dict[str, Any]:
        """Return a row, if there is one, with the rater's own rows before and after it, and the progress."""
        history, id_of = self.desk.history(rater), self.desk.rows.id_of
        place = history.index(position) if position in history else len(history)
        return {
            "row": None if position is None else self._row(rater, position),
            "number": place + 1,
            "before": id_of[history[place - 1]] if place else None,
            "after": id_of[history[place + 1]] if place + 1 < len(history) else None,
            "progress": self.desk.progress()._asdict(),
        }

    def _row(self, rater: str, position: int) -> dict[str, Any]:
        rows = self.desk.rows
        row_id = rows.id_of[position]
        is_swapped = rows.is_swapped(row_id, rater)
        given = None
        if entry := self.desk.entry(rater, position):
            offered = {name: self.buttons.offered(label) or label for name, label in entry.labels.items()}
            labels = self.buttons.turned(offered, is_swapped)
            given = {"labels": labels, "skip": entry.skip, "note": entry.note, "version": _version(entry)}
        texts = rows.texts(position, is_swapped)
        return {"id": row_id, "context": rows.context(position), "texts": texts, "given": given}


def make_app(labelling: Labelling, host_names: Sequence[str], token: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)

    @app.get("/")
    async def page() -> Response:
        return _file("page.html", "text/html")

    @app.get("/static/{name}")
    async def asset(name: str) -> Response:
        if name not in ASSETS:
            raise HTTPException(status.HTTP_404_NOT_FOUND)
        return _file(name, ASSETS[name])

    @app.get("/api/task")
    async def describe() -> Response:
        return _json(labelling.task)

    @app.post("/api/next")
    async def next_row(visit: Visit) -> Response:
        labelling.admit(visit)
        return _json(labelling.next_row(visit))

    @app.post("/api/earlier")
    async def earlier_row(visit: Visit) -> Response:
        labelling.admit(visit)
        return _json(labelling.earlier_row(visit))

    @app.post("/api/answer")
    async def save_and_go_on(answer: Answer) -> Response:
        labelling.admit(answer)
        labelling.save(answer)
        return _json(labelling.next_row(answer))

    @app.post("/api/change")
    async def save_and_stay(answer: Answer) -> Response:
        labelling.admit(answer)
        labelling.save(answer)
        return _json(labelling.earlier_row(answer))

    @app.post("/api/leave")
    async def leave(visit: Visit) -> Response:
        labelling.desk.release(visit.rater, visit.tab)
        return _json({})

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _json({"detail": f"{first['loc'][-1]}: {first['msg']}."}, status.HTTP_422_UNPROCESSABLE_CONTENT)

    assets = [f"/static/{name}" for name in ASSETS]
    return guard(app, host_names, token, max_bytes=MAX_REQUEST_BYTES, open_paths=assets, linked_paths=["/"])


def _pair_captions(count: int) -> list[str]:
    """Name the sides as they are shown. The user's own words would point at the wrong text in a swapped pair.

    >>> _pair_captions(3)
    ['A is better', 'Tie', 'B is better']
    """
    per_side, ties = divmod(count, 2)
    degrees = DEGREES.get(per_side) or [f"better by {steps}" for steps in range(1, per_side + 1)]
    for_first = [f"A is {degree}" for degree in reversed(degrees)]
    for_second = [f"B is {degree}" for degree in degrees]
    return [*for_first, *["Tie"] * ties, *for_second]


def _version(entry: Entry) -> str:
    return entry.time.isoformat()


def _plain(label: Label) -> Label:
    """Write a whole number without a decimal point."""
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _file(name: str, media_type: str) -> Response:
    return Response((STATIC / name).read_bytes(), headers=HEADERS, media_type=media_type)


def _json(content: Any, status_code: int = status.HTTP_200_OK) -> Response:
    """Write ASCII, which can also carry a text that has half of a surrogate pair."""
    return Response(json.dumps(content), status_code, HEADERS, "application/json")
