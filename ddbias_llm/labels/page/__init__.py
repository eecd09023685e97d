"""The web page on which people label rows, one at a time."""
