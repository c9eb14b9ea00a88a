"""`inspect`: what some data holds."""
