"""`evaluate`: figures and a report on labelled rows."""
