"""First passes that are already right on average, where the best correction is none."""
