"""The paper's theory on synthetic transformers, corrected by the same DDbias as language models."""
