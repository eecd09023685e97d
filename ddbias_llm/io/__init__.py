"""Files: tables and saved fits."""
