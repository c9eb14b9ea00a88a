"""`submit`: a command as a Ray job."""
