"""Reading and writing users' tables, in the format that a name implies. See docs/files.md."""

from ddbias_llm.io.tables.reading import open_table, read_table
from ddbias_llm.io.tables.table import Table, TableFile
from ddbias_llm.io.tables.writing import check_writable, write_parts, write_table

__all__ = ["Table", "TableFile", "check_writable", "open_table", "read_table", "write_parts", "write_table"]
