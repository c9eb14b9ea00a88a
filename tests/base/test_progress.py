import io

import pytest

from pipelines.base import progress
from pipelines.base.display import Facts, Screen, Table

HOSTILE = "a\x1b]0;title\x07\x9b2J\r\u202e\udc9b é 日本 👩‍💻"
SPELT_OUT = r"a\x1b]0;title\x07\x9b2J\r\u202e\udc9b é 日本 👩‍💻"


@pytest.fixture
def screen(monkeypatch):
    monkeypatch.setattr(progress, "console", Screen(io.StringIO(), 200))
    return progress.console


def test_notes_results_and_tables_spell_out_control_characters(screen):
    progress.note(HOSTILE)
    screen.out(HOSTILE)
    screen.show([Facts({"file": HOSTILE}), Table([HOSTILE], [[HOSTILE]])])
    assert screen.file.getvalue().count(SPELT_OUT) == 5


def test_a_live_bar_does_too(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "console", Screen(io.StringIO(), 200))
    with progress.progress(HOSTILE) as update:
        update(0.5, HOSTILE)
    shown = progress.console.file.getvalue()
    assert (SPELT_OUT in shown, "100%" in shown, "\x9b" in shown) == (True, True, False)
