"""A comparison straight from sheets and logs, with the labels of earlier weeks.

`sources.py` reads the files, `stacking.py` makes one table of them, `earlier_labels.py` finds the labels' rows, and
`running.py` takes those steps in turn.
"""
