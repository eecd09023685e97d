"""The result files of evaluation tools, as one sheet for an audit. A new tool is a module, and a name in `READERS`."""

from ddbias_llm.auditing.importers.sheet import ImportedSheet, check_unlabelled, import_logs

__all__ = ["ImportedSheet", "check_unlabelled", "import_logs"]
