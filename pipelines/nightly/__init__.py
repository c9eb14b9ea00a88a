"""`nightly`: import, retrain, promote and score, from one file."""
