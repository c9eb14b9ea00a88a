"""Values as people read them, the same in the terminal and in reports."""

import re
from collections.abc import Sequence

# C0 but for tab and newline, C1, line separators, bidirectional overrides, and a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With the characters that a terminal would obey spelt out, as Python writes them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def figure(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {figure(item)}" for key, item in value.items()) or "-"
    if isinstance(value, list):
        separator = "; " if value and isinstance(value[0], dict) else ", "
        return separator.join(map(figure, value)) or "-"
    return str(value)


def some_of(names: Sequence[object], count: int) -> str:
    """The first `count`, and how many more there are."""
    shown = ", ".join(map(str, names[:count]))
    return f"{shown} and {len(names) - count:,} more" if len(names) > count else shown
