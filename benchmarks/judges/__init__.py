"""Real LLM judges beside trusted labels. data_cards/judges.md describes the sets."""
