"""`compile`: from a function to its programs, and from a call to the one that fits."""
