"""A comparison straight from sheets and logs.

`sources.py` reads the files, `stacking.py` makes one table of them, and `running.py` compares and draws.
"""
