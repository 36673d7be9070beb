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
    installed = sorted({it.name for it in font_manager.fontManager.ttflist} - {FONT})
    for name in (FONT, *installed):
        with suppress(RuntimeError, OSError, ValueError):
            file = font_manager.findfont(
                font_manager.FontProperties(family=[name]), fallback_to_default=False
            )
            if "Last Resort" not in name and font_manager.get_font(file).get_char_index(
                ord(letter)
            ):
                return name
    return None
