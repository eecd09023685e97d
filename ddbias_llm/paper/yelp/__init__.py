"""The RPI and ROR tasks, from the Yelp Open Dataset to a table of errors."""
