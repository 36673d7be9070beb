"""Recording episodes with no display."""

import os
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fednpg.errors import InputError, require
from fednpg.experience.environments import Env

_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')).close()"


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Env], None]]:
    """Gives a function that adds an environment's current frame to the video."""
    ffmpeg = require("imageio_ffmpeg", "video")
    formats = {".mp4": ("libx264", "yuv420p"), ".gif": ("gif", "rgb8")}
    if path.suffix.lower() not in formats:
        raise InputError(f"a video is an .mp4 or a .gif file, not {path}")
    codec, pixels = formats[path.suffix.lower()]
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    writer: Generator[None, Any, None] | None = None

    def add_frame(env: Env) -> None:
        nonlocal writer
        if writer is None and hasattr(env.unwrapped, "mujoco_renderer"):
            _choose_opengl()
        frame: Any = env.render()
        if np.ndim(frame) != 3:
            raise InputError("the environment gives no picture with render_mode='rgb_array'")
        if writer is None:
            writer = ffmpeg.write_frames(
                str(path.absolute()),
                frame.shape[1::-1],
                fps=env.metadata.get("render_fps", 30),
                codec=codec,
                pix_fmt_out=pixels,
                macro_block_size=2,
                ffmpeg_log_level="error",
            )
            writer.send(None)
        writer.send(np.ascontiguousarray(frame, np.uint8))

    try:
        yield add_frame
    finally:
        if writer is not None:
            writer.close()


def _choose_opengl() -> None:
    """Try each backend in a process of its own, because one that fails can abort its process."""
    backends = (
        [os.environ["MUJOCO_GL"]] if os.environ.get("MUJOCO_GL") else ["egl", "osmesa", "glfw"]
    )
    for backend in backends:
        variables = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], env=variables, capture_output=True
        ).returncode:
            os.environ["MUJOCO_GL"] = backend
            return
    raise InputError(
        f"MuJoCo cannot render with MUJOCO_GL={' or '.join(backends)}; install libosmesa6 "
        "(Debian, Ubuntu) and set MUJOCO_GL=osmesa, or a GPU driver and MUJOCO_GL=egl"
    )
