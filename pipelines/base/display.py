"""What a result looks like to a person: the same blocks as text in a terminal, and as HTML in a notebook."""

import html
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from pipelines.base.redaction import redact_urls
from pipelines.base.text import figure, printable

UNWRAPPED = 200  # the width of text that goes to no terminal


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Facts:
    values: Mapping[str, object]

    def rows(self) -> list[list[object]]:
        return [[key.replace("_", " "), value] for key, value in self.values.items() if value is not None]


Block = Table | Facts | str


class Screen(Console):
    """Prints users' text as it is, but for control characters, which it spells out. By default, to stderr."""

    def __init__(self, file: TextIO | None = None, width: int | None = None, plain: bool = False) -> None:
        super().__init__(
            stderr=True,
            file=file,
            width=width,
            force_terminal=False if plain else None,
            force_jupyter=False,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, a table's cells included, before its width is measured."""
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """The work goes on, and keeps its exit code, when the reader of its output has gone."""
        self.quiet = True

    def show(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if isinstance(block, Table):
                self._show_table(block)
            elif isinstance(block, Facts):
                width = max(map(len, block.values), default=0)
                for name, value in block.rows():
                    self.print(f"{name:<{width}}  {_cell(value)}")
            else:
                self.print(_cell(block))

    def _show_table(self, block: Table) -> None:
        table = rich.table.Table(*block.headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in block.rows:
            table.add_row(*map(_cell, row))
        self.print(table, soft_wrap=False)


def _cell(value: object) -> str:
    text: str = redact_urls(figure(value))
    return text


def as_text(blocks: Iterable[Block]) -> str:
    text = io.StringIO()
    Screen(text, UNWRAPPED, plain=True).show(blocks)
    return text.getvalue().rstrip()


def as_html(blocks: Iterable[Block]) -> str:
    pieces = []
    for block in blocks:
        if isinstance(block, Table):
            pieces.append(
                f"<table><thead>{_html_rows('th', [block.headers])}</thead>{_html_rows('td', block.rows)}</table>"
            )
        elif isinstance(block, Facts):
            pieces.append(f"<table>{_html_rows('td', block.rows())}</table>")
        elif block:
            pieces.append(f"<p>{_escaped(block)}</p>")
    # Without these classes, Jupyter would typeset a class called "$5 or $10" as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


def _html_rows(tag: str, rows: Iterable[Sequence[object]]) -> str:
    lines = []
    for row in rows:
        cells = "".join(f'<{tag} style="text-align: left">{_escaped(value)}</{tag}>' for value in row)
        lines.append(f"<tr>{cells}</tr>")
    return "".join(lines)


def _escaped(value: object) -> str:
    return html.escape(printable(_cell(value)))
