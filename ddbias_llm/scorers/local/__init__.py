"""A causal language model in this process."""

from ddbias_llm.errors import require

require("torch", "A model that runs in this process")
