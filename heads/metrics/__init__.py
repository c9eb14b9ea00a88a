"""Figures of merit with bootstrap intervals and trivial baselines."""
