"""Paths on any filesystem, checksummed records, shards of files, and the workspace."""
