"""Speed on a CPU, beside the `transformers` pipeline and llama.cpp."""
