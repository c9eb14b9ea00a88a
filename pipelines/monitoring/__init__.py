"""`monitor`: how the published scores did, night by night."""
