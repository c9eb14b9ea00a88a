"""From DATA as users write it to batches of checked rows."""
