"""LoRA training of the number reading."""
