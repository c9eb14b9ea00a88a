"""`import`: files into a cache."""
