"""What makes two rows the same row: ids, dates, and the rows that a model has seen."""
