"""How good scores are to act on: each band, a review budget, and the baselines. For training and evaluation alike."""
