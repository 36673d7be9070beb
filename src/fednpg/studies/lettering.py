"""Users' labels in a figure, where room is short and a font may lack their letters."""

import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

from matplotlib import font_manager

FONT = "DejaVu Sans"  # it comes with Matplotlib
_WIDTH, _LINES = 48, 2


def fonts(texts: Iterable[str]) -> list[str]:
    """Ours, and then installed ones for the letters that it lacks."""
    return list(dict.fromkeys([FONT, *filter(None, map(_font_with, sorted(set("".join(texts)))))]))


def legible(labels: Sequence[str]) -> list[str]:
    """One that cannot be shown whole keeps both its ends, and gets its number in the list."""
    texts = []
    for number, label in enumerate(labels, 1):
        letters = "".join(it if it.isprintable() and _font_with(it) else "?" for it in label)
        width = (
            _WIDTH // 2 if max(letters, default="") > "\u2e7f" else _WIDTH
        )  # CJK is twice as wide
        lines = textwrap.wrap(letters, width)
        if len(lines) > _LINES:
            lines = [f"#{number} {letters[: width - 5]}…", f"…{letters[1 - width :]}"]
        elif letters != label:
            lines = textwrap.wrap(f"#{number} {letters}", width)
        texts.append("\n".join(lines))
    return texts


@cache
def _font_with(letter: str) -> str | None:
    upright = (
        it for it in font_manager.fontManager.ttflist if (it.style, it.weight) == ("normal", 400)
    )
    for font in sorted(upright, key=lambda it: (it.name != FONT, it.name, it.fname)):
        with suppress(RuntimeError, OSError):
            has = font_manager.get_font(font.fname).get_char_index(ord(letter))
            if has and "Last Resort" not in font.name:  # which has a box for every letter
                return font.name
    return None
