"""The ways to compute a head, and the check that a quick one is close enough."""
