"""One module for each step of the work, run by the driver."""
