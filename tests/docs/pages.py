"""The manual's pages, as blocks of code and as prose."""

import ast
import builtins
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.stem: path.read_text(encoding="utf-8") for path in _PATHS}

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    heading: str
    language: str
    code: str

    def __str__(self):
        return f"{self.page}: {self.heading}"


def blocks(page):
    for found in _BLOCK.finditer(PAGES[page]):
        heading = re.findall(r"^#+ (.*)", _BLOCK.sub("", PAGES[page][: found.start()]), re.MULTILINE)[-1]
        yield Block(page, heading, found[1], textwrap.dedent(found[2]))


def prose(page):
    """Return a page without its blocks of code."""
    return _BLOCK.sub("", PAGES[page])


def spans(text):
    """Return what stands between backticks."""
    return [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", text)]


def tables(page):
    """Yield each table's header and rows, as lists of cells."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield header, rows


def free_names(code):
    """Return the names that a block uses before it has defined them."""
    defined, free = set(dir(builtins)), set()
    for statement in ast.parse(code).body:
        nodes = list(ast.walk(statement))
        targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
        targets += [node.optional_vars for node in nodes if isinstance(node, ast.withitem) and node.optional_vars]
        own = {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
        own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= {node.name for node in nodes if isinstance(node, ast.ExceptHandler)}
        free |= (
            {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)} - defined - own
        )
        defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        defined |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return free


BLOCKS = [block for page in PAGES for block in blocks(page)]
