"""Jobs made of several stages."""
