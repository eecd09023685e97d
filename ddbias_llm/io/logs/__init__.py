"""The result files of evaluation tools, as one sheet for an audit. See docs/audit.md."""

from ddbias_llm.io.logs.sheet import ImportedSheet, check_unlabelled, import_logs

__all__ = ["ImportedSheet", "check_unlabelled", "import_logs"]
