"""Names for things, made from what they are. Stored files depend on this recipe."""

import json
from typing import Any

import xxhash


def digest(*values: Any) -> str:
    """A stable 128-bit name for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
