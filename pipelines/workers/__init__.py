"""What runs inside a worker. It needs neither Ray nor MLflow, so it is quick to test and to time."""
