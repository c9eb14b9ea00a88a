"""`score` and `load`: from features to published scores. Start with driver.py and worker.py."""
