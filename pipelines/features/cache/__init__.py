"""The cache's format, and writing it."""
