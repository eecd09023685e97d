"""The words for ratings from pairs."""

from ddbias_llm.auditing.render.sentences.base import register

register({})
