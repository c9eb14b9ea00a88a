"""Finding, reading and writing features and labels."""
