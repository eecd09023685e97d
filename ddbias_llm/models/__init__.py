"""A language model as an in-context learner: prompts, number reading and the forward passes."""
