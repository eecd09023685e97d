"""The method: second passes that learn a first pass's residuals, their intervals, and the choice of clean rows."""
