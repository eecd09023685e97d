"""What an analysis has to say, before it is put into words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Finding:
    """A code, and the numbers and names that go with it. `render/sentences/` has the words for each code.

    >>> Finding.of("few labels", count=3, enough=15).facts["count"]
    3
    """

    code: str
    facts: Mapping[str, Any]

    @classmethod
    def of(cls, code: str, /, **facts: Any) -> Self:
        return cls(code, facts)
