"""What `--epsilon` promises, as a run's folder and a site's state it."""

import json
from pathlib import Path

from fednpg.aggregation import noise
from fednpg.config import Learning
from fednpg.storage.files import write_atomically

_UNIT = (
    "One episode of one agent, over the whole run. The two cases that cannot be told apart are "
    "that the episode counts, and that it adds zeros."
)
_COVERS = (
    "Every number that an agent sends about its episodes, and so the policy, the normaliser, the "
    "server's checkpoint and the training figures in the server's metrics."
)
_LEAVES = (
    "What many episodes have in common, such as a site's dynamics; when an agent replies, and "
    "whether it fails; evaluations; a policy that the run started from; a site's own metrics."
)
_EPISODES = "No episode depends on an earlier one, or is played again in another batch or run."


def write_guarantee(path: Path, learning: Learning) -> None:
    """A site's folder can go on to a run that gives none."""
    if not learning.epsilon:
        if is_guarantee(path):
            path.unlink()
        return
    trust = "No other party need be honest: each agent adds all of the noise."
    if learning.secure:
        count = (
            f"{learning.honest} agents, or all if fewer,"
            if learning.honest
            else "all but one agent"
        )
        trust = (
            f"In each masked sum, {count} add their part of the noise and keep it secret. The "
            "server follows the protocol of the masks."
        )
    statement = {
        "epsilon": learning.epsilon,
        "delta": noise.DELTA,
        "unit": _UNIT,
        "covers": _COVERS,
        "does_not_cover": _LEAVES,
        "assumptions": [_EPISODES, trust],
        "mechanism": "OpenDP's discrete Gaussian, once for each batch",
        "sensitivity": noise.SENSITIVITY,
        "noise_multiplier": noise.multiplier(learning.epsilon),
    }
    write_atomically(path, json.dumps(statement, indent=2).encode() + b"\n")


def is_guarantee(path: Path) -> bool:
    return path.is_file() and b'"noise_multiplier"' in path.read_bytes()
