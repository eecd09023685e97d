"""The sheet that people fill in, and the labels that it offers. It shows nothing that could sway a label."""

import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Alignment, Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from ddbias_llm.data.answers import Choices, Classes, Scale
from ddbias_llm.data.files import is_stream, replacing
from ddbias_llm.data.replies import MISSING, ReplyReader
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table, check_writable, read_table, workbook, write_table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.ids import RowId

ID, LABEL, NOTES, DRAW = "id", "label", "notes", "draw"
OWN_HEADERS = (ID, LABEL, NOTES, DRAW)

_CUT = " [... cut: too long for a cell]"
_MAX_LIST_CHARACTERS = 255  # Excel's, for a drop-down's list that is written out
# The widths of the columns, in characters.
_WIDTHS = {ID: 6, NOTES: 30, DRAW: 6}
_LEAST_LABEL_WIDTH = 12
_FILTER_BUTTON_WIDTH = 4
_WIDTH_OF_ALL_TEXTS = 130
_MAX_TEXT_WIDTH = 90

USUAL_SCALE = (1, 5)
MAX_WORDS = 21  # that are taken from existing labels
MAX_WORD_CHARACTERS = 60  # A longer text is a reply, and no name of an answer.
LEAST_UNREAD = 0.2  # Where a smaller share of the words are no number, those are typing mistakes.
# The words whose order is plain. Any others are taken to be classes.
KNOWN_ORDERS = (
    ("no", "yes"),
    ("fail", "pass"),
    ("false", "true"),
    ("incorrect", "correct"),
    ("low", "medium", "high"),
    ("terrible", "bad", "poor", "fair", "good", "very good", "excellent"),
)

Options = list[str | float]


def shown_header(name: str) -> str:
    """Return the header under which a column is shown, which must not be one of the blind sheet's own."""
    return f"{name} (text)" if header_key(name) in OWN_HEADERS else name


def write_blind_sheet(
    frame: pd.DataFrame, output: Path | None, options: Sequence[str | float], asked: Sequence[str] = (LABEL,)
) -> None:
    """Write the sheet. A workbook's `asked` columns offer the `options` in a drop-down, and take other labels too."""
    if output is None or output.suffix.lower() != ".xlsx":
        write_table(frame, output)
        return
    fitted = frame.map(lambda cell: workbook.cut_to_fit(as_text(cell), _CUT))
    check_writable(fitted, output)
    if cut := (fitted != frame.map(as_text)).to_numpy().sum():
        warn(f"{cut:,} texts are too long for a workbook's cell, and are shown cut; a .csv would hold them whole.")
    with replacing(output) as draft, draft.open("wb") as file, workbook.new_workbook(file) as book:
        _fill(book, fitted, options, asked)


def check_unfilled(output: Path | None) -> None:
    """Refuse to replace anything but a blind sheet in which nothing has been typed."""
    if output is None or str(output) == "-" or is_stream(output) or not (output.exists() and output.stat().st_size):
        return
    try:
        file = read_table(output, [ID, NOTES])
    except InputError as error:
        raise InputError(f"{output} exists and may hold labels; choose another name, or delete it.") from error
    if not _is_as_drawn(file):
        raise InputError(
            f"{output} has been filled in, and would be overwritten. "
            f"For another round, choose another name and pass --labels {output}."
        )


def asked_answers(
    scale: tuple[float, float] | None, step: float | None, choices: Any, classes: Any
) -> Scale | Choices | Classes | None:
    """Return the labels that are asked for, or None if nothing was said."""
    if sum([bool(scale), choices is not None, classes is not None]) > 1 or (step is not None and not scale):
        raise InputError("Give either --scale, with --step if you like, or --choices, or --classes.")
    if classes is not None:
        return Classes.of(classes)
    if choices is not None:
        return Choices.of(choices)
    return Scale.of(scale, step) if scale else None


def label_reader(scale: tuple[float, float] | None, step: float | None, choices: Any, classes: Any) -> ReplyReader:
    """Return the reader of the labels that are asked for, which takes any number if nothing was said."""
    answers = asked_answers(scale, step, choices, classes)
    return answers.reader() if answers else ReplyReader()


def asked_options(scale: tuple[float, float] | None, step: float | None, choices: Any, classes: Any) -> Options:
    """Return the numbers of a scale, or the words of choices or classes as they were listed, or else none."""
    answers = asked_answers(scale, step, choices, classes)
    if isinstance(answers, Classes):
        return list(map(str, answers.listed))
    if isinstance(answers, Choices):
        return [word for word, _ in answers.values]
    return list(answers.numbers) if answers else []


def advice_on_words(cells: pd.Series) -> str:
    """Say how to name the words that most of some labels or scores are. The text is empty if they are no words.

    >>> advice_on_words(pd.Series(["Good", "poor"])), advice_on_words(pd.Series([1, 2, "?"]))
    ('Give their order with choices (--choices poor,good).', '')
    """
    texts = pd.Series([as_text(cell).strip() for cell in cells.dropna()], dtype=object)
    texts = texts[~texts.str.upper().isin(MISSING)]
    is_word = texts.str[:1].str.isalpha() & (texts.str.len() <= MAX_WORD_CHARACTERS)
    is_unread = np.isnan(ReplyReader().column(texts))
    words = texts[is_word & (is_unread | texts.str.isalpha())]  # Yes and no are read, and may stand beside others.
    if len(words) <= len(texts) / 2 or (is_word & is_unread).sum() < LEAST_UNREAD * len(words):
        return ""
    spellings = {word.casefold(): word for word in words.unique()[::-1]}
    for order in KNOWN_ORDERS:
        if set(spellings) <= set(order):
            seen = [word for word in order if word in spellings]
            return f"Give their order with choices (--choices {','.join(seen if len(seen) > 1 else order)})."
    names = ",".join(sorted(spellings.values())) if 1 < len(spellings) <= MAX_WORDS else "a,b,c"
    return f"List all that there may be as classes (--classes {shlex.quote(names)})."


def used_options(known_labels: pd.Series) -> Options:
    """Return the words among existing labels, or the whole numbers that they span, which by default are 1 to 5."""
    texts = (as_text(label).strip() for label in known_labels.dropna())
    spellings = {text.casefold(): text for text in texts}
    numbers = pd.to_numeric(pd.Series([text.replace(",", ".") for text in spellings]), errors="coerce")
    numbers = numbers[numbers.abs() < math.inf]
    if len(numbers) < len(spellings) / 2:
        return [spellings[word] for word in sorted(spellings)[:MAX_WORDS]]
    if numbers.between(*USUAL_SCALE).all():
        return list(Scale.of(USUAL_SCALE, 1).numbers)
    low = min(math.floor(numbers.min()), 1)
    high = max(math.ceil(numbers.max()), 1)
    return list(Scale.of((low, high), 1).numbers)


def _is_as_drawn(file: Table) -> bool:
    """Say whether the id and the shown texts are followed only by empty columns: `label` or criteria, then `notes`."""
    text_counts = {len(row_id.names) if row_id else 0 for row_id in map(RowId.parse, file.column(ID))}
    if 0 in text_counts or len(text_counts) > 1:
        return False
    if not text_counts:
        return True
    to_fill = [
        header_key(header) for header in file.cells.columns[1 + text_counts.pop() :] if header_key(header) != DRAW
    ]
    asked = [LABEL] if file.has(LABEL) else to_fill[:-1]
    return bool(asked) and to_fill == [*asked, NOTES] and not any(file.filled(header).any() for header in to_fill)


def _fill(book: Any, frame: pd.DataFrame, options: Sequence[str | float], asked: Sequence[str]) -> None:
    sheet = book.create_sheet("to label")
    letters = {name: get_column_letter(number) for number, name in enumerate(frame.columns, 1)}
    label_width = max([_LEAST_LABEL_WIDTH, *(len(as_text(option)) for option in options)])
    widths = _WIDTHS | {name: max(label_width, len(name) + _FILTER_BUTTON_WIDTH) for name in asked}
    text_width = min(_MAX_TEXT_WIDTH, _WIDTH_OF_ALL_TEXTS // (len(letters) - len(widths)))
    for name, letter in letters.items():
        sheet.column_dimensions[letter].width = widths.get(name, text_width)
    sheet.column_dimensions[letters[DRAW]].hidden = True
    sheet.freeze_panes = "A2"
    sheet.auto_filter.ref = f"A1:{letters[DRAW]}{len(frame) + 1}"
    drop_down = DataValidation("list", _listed(book, options), allow_blank=True, showErrorMessage=False)
    for name in asked:
        drop_down.add(f"{letters[name]}2:{letters[name]}{len(frame) + 1}")
    sheet.data_validations.append(drop_down)
    for index, row in enumerate((frame.columns, *frame.to_numpy())):
        cells = [workbook.as_cell(sheet, text) if text else WriteOnlyCell(sheet) for text in row]
        for name, cell in zip(letters, cells, strict=True):
            cell.alignment = Alignment(vertical="top", wrap_text=name not in (ID, DRAW))
            if not index:
                cell.font = Font(name="Calibri", size=11, bold=True)
        sheet.append(cells)


def _listed(book: Any, options: Sequence[str | float]) -> str:
    """Return a drop-down's formula. Options with punctuation, which locales read differently, go on a hidden sheet."""
    texts = list(map(as_text, options))
    listed = ",".join(texts)
    if len(listed) <= _MAX_LIST_CHARACTERS and all(re.fullmatch(r"[\w ]+|-\d+", text) for text in texts):
        return f'"{listed}"'
    sheet = book.create_sheet("options")
    sheet.sheet_state = "hidden"
    for option in options:
        sheet.append([workbook.as_cell(sheet, option)])
    return f"options!$A$1:$A${len(options)}"
