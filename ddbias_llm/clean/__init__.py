"""Getting and judging clean examples."""
