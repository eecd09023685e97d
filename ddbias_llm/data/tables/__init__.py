"""Reading and writing users' tables, in the format that a name implies. See docs/files.md."""

from ddbias_llm.data.tables.formats import check_writable, open_table, read_table, write_parts, write_table
from ddbias_llm.data.tables.table import Table, TableFile

__all__ = ["Table", "TableFile", "check_writable", "open_table", "read_table", "write_parts", "write_table"]
