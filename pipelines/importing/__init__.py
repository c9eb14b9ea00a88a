"""`import` and `forget`: changing which rows a cache has."""
