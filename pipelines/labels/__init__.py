"""Label tables, and their join to the rows."""
