"""Recording episodes as a video. Ours end with a mark, so that no other file is replaced."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fednpg.envs.episodes import Frame
from fednpg.errors import InputError, require
from fednpg.storage.files import check_replaceable, replacing

_MARK = b"made by fednpg"
# Players skip both of these: a "free" box of MP4, and a comment of GIF with the file's last byte.
_MP4_ENDING = (8 + len(_MARK)).to_bytes(4) + b"free" + _MARK
_GIF_ENDING = b"!\xfe" + bytes([len(_MARK)]) + _MARK + b"\0;"


@dataclass(frozen=True)
class _Format:
    codec: str
    pixels: str
    ending: bytes  # It ends a video of ours, in place of the last `dropped` bytes.
    dropped: int


_FORMATS = {
    ".mp4": _Format(codec="libx264", pixels="yuv420p", ending=_MP4_ENDING, dropped=0),
    ".gif": _Format(codec="gif", pixels="rgb8", ending=_GIF_ENDING, dropped=1),
}


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame to the video, which appears when the block ends."""
    ffmpeg = require("imageio_ffmpeg", "video")
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"a video is an .mp4 or a .gif file, not {path}")
    form = _FORMATS[suffix]
    check_replaceable(path, "a video", _is_ours)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = None

    def add(frame: Frame) -> None:
        nonlocal writer
        if writer is None:  # Only the first frame tells the size and the rate.
            height, width = frame.pixels.shape[:2]
            writer = ffmpeg.write_frames(
                str(draft.absolute()),
                (width, height),
                fps=frame.rate,
                codec=form.codec,
                pix_fmt_out=form.pixels,
                macro_block_size=2,
                ffmpeg_log_level="error",
                output_params=["-f", suffix.removeprefix(".")],
            )
            stack.enter_context(closing(writer))
            writer.send(None)
        writer.send(frame.pixels)

    with replacing(path) as draft:
        with ExitStack() as stack:
            yield add
        with draft.open("r+b") as file:
            file.seek(-form.dropped, os.SEEK_END)
            file.write(form.ending)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2 * len(_MARK)))
        return _MARK in file.read()
