"""The first pass: prompts, a model in this process or behind a server, or scores that the user already has."""
