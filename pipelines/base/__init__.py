"""Errors, storage, settings and progress: what every other layer stands on."""
