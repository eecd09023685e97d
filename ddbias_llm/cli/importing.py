"""`ddbias importing`"""


def import_results() -> None:
    """."""
