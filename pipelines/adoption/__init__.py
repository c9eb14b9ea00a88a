"""`register`: a user's own weights as a model version."""
