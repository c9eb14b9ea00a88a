"""`forget`: rows out of a cache, the workspace and published scores."""
