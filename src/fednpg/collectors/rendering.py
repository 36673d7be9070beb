"""Pictures of an environment, with no display."""

import os
import subprocess
import sys

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.naming import Env
from fednpg.errors import InputError

_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')).close()"


class Camera:
    def __init__(self, env: Env) -> None:
        self._env, self.rate = env, env.metadata.get("render_fps", 30)
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if hasattr(env.unwrapped, "mujoco_renderer"):
            _choose_opengl()

    def picture(self) -> Array:
        pixels = np.asarray(self._env.render())
        if pixels.ndim != 3:
            raise InputError("the environment gives no picture with render_mode='rgb_array'")
        return pixels.astype(np.uint8, order="C")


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
