"""An audit's statistics and its report."""
