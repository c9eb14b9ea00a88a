"""`review`: the analysts' queue, with reasons."""
