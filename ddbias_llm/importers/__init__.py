"""The result files of evaluation tools, as one sheet for an audit. A new tool is a module, and a name in `READERS`."""

from ddbias_llm.importers.answer import QUESTION_GROUP, Log
from ddbias_llm.importers.sheet import ImportedSheet, check_unlabelled, choose_metric, import_logs, read_log, sheet_of

__all__ = [
    "QUESTION_GROUP",
    "ImportedSheet",
    "Log",
    "check_unlabelled",
    "choose_metric",
    "import_logs",
    "read_log",
    "sheet_of",
]
