"""A causal language model that runs in this process.

A prediction goes from `model` through `tokens` and `forward`, and in a tuned model through `cpu` and `products`.
The other modules do their work when the model is loaded.
"""

from ddbias_llm.errors import require

require("torch", "A model that runs in this process")
