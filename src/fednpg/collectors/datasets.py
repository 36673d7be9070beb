"""Logs in a Minari dataset that is on this machine. Nothing is downloaded."""

from typing import Any

from fednpg.collectors.logs import Logs, checked_episodes
from fednpg.errors import InputError, require
from fednpg.policy.spaces import Spaces

PREFIX = "minari:"
_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")


def read_dataset(name: str, spaces: Spaces) -> Logs:
    """Read and check the dataset that `name` gives as minari:ID."""
    episodes = _episodes(name)
    if not episodes:
        raise InputError(f"the demos {name} have no episodes")
    arrays = {kind: [getattr(episode, kind) for episode in episodes] for kind in _ARRAYS}
    return checked_episodes(name, arrays, spaces)


def _episodes(name: str) -> list[Any]:
    minari = require("minari", "minari")
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage.datasets_root_dir import get_dataset_path

    dataset_id = name.removeprefix(PREFIX)
    try:
        folder = get_dataset_path(dataset_id) / "data"
        if not folder.is_dir():
            raise InputError(
                f"the demos {name} are not in {folder.parent}, and fednpg downloads nothing; "
                f"run `minari download {dataset_id}`, or set MINARI_DATASETS_PATH"
            )
        # To find a space that a dataset lacks, Minari would import whatever the dataset names.
        metadata = MinariStorage.read_raw_metadata(folder)
        if "observation_space" not in metadata or "action_space" not in metadata:
            raise InputError(
                f"the demos {name} do not state their spaces, and no dataset makes fednpg import "
                "an environment; if you trust it, load it with Minari and pass its arrays"
            )
        return list(minari.load_dataset(dataset_id, download=False).iterate_episodes())
    except InputError:
        raise
    except Exception as error:  # Minari, h5py and Arrow each have their own errors.
        raise InputError(f"{name} cannot be read as a Minari dataset: {error}") from None
