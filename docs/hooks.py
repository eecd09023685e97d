"""What MkDocs needs to build the manual: the pages outside docs/, and the reference of the commands."""

import html
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# The site has the layout of a clone, so that the same relative links work in both.
PUBLISHED = (
    *("README.md", "CHANGELOG.md", "docs/**/*.md", "docs/**/*.png", "docs/*.css"),
    *("data_cards/*.md", "benchmarks/results/*", "ddbias_llm/**/*.py", "synthetic/*.py"),
)
PLACE_OF_COMMANDS = "<!-- commands -->"
PROGRAMS = {
    "ddbias": "ddbias_llm/cli/__init__.py",
    "recipes/finetune_llama.py": "recipes/finetune_llama.py",
    "recipes/simulate_yelp.py": "recipes/simulate_yelp.py",
    "python -m synthetic": "synthetic/__main__.py",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keep the theme's files, and take the pages from their places in the clone."""
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern))
    return Files([*of_theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)])


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Fill in the reference of the commands."""
    if PLACE_OF_COMMANDS not in markdown:
        return markdown
    sys.path.insert(0, str(ROOT))
    programs = {
        name: typer.main.get_command(runpy.run_path(str(ROOT / path))["app"]) for name, path in PROGRAMS.items()
    }
    sections = [section for name, program in programs.items() for section in _sections(name, program)]
    return markdown.replace(PLACE_OF_COMMANDS, "\n\n".join(sections))


def _sections(name: str, command: Any) -> Iterator[str]:
    """Yield a section with the help of a command, and one for each command under it."""
    rows = [_row(option, typer.Context(command)) for option in command.params if not option.hidden]
    table = ["| argument | meaning |", "|---|---|", *rows] if rows else []
    yield "\n".join([f"## {name}", "", command.help or "", "", *table])
    for word, inner in getattr(command, "commands", {}).items():
        yield from _sections(f"{name} {word}", inner)


def _row(option: Any, context: typer.Context) -> str:
    """Return a row of the table, with the two columns that `--help` prints for an argument or a flag."""
    usage, meaning = (html.escape(text).replace("|", "&#124;") for text in option.get_help_record(context))
    return f"| <code>{usage}</code> | {meaning} |"
