"""Values as people read them, the same in the terminal and in reports."""

from typing import Any


def figure(value: Any) -> str:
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
        return ("; " if value and isinstance(value[0], dict) else ", ").join(map(figure, value)) or "-"
    return str(value)


def interval(metric: dict[str, Any]) -> str:
    return "too few groups" if metric["low"] is None else f"{figure(metric['low'])} to {figure(metric['high'])}"
