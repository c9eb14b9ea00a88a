"""`demo`: both heads on generated data."""
