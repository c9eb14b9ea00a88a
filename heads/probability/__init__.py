"""The probability head: class probabilities for a customer. head.py joins its parts."""
