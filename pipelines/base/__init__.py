"""Errors, settings, results and progress: what every other folder stands on."""
