"""Bradley-Terry ratings of systems from a judge's votes on all matches and trusted labels on a few.

`bradley_terry` has the plain ratings, `judge` reads the votes, and `label_model` learns how the labels differ from
them, with its `priors` and its `posterior`. `ratings`, `head_to_head` and `planning` draw the conclusions.
"""
