"""What the package's web servers share: where they listen, and whose requests they answer."""

from ddbias_llm.web.guards import guard
from ddbias_llm.web.listening import LOOPBACK, TOKEN_VARIABLE, Listener, listen

__all__ = ["LOOPBACK", "TOKEN_VARIABLE", "Listener", "guard", "listen"]
