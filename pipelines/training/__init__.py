"""`train`: from labelled features to a registered model. Start with driver.py and loop.py."""
