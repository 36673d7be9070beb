"""A checkpoint: the server's state in one file, and the agents' in a folder of its own.

An agent's state holds its recent observations, actions and rewards, so it is kept apart.
"""

from dataclasses import dataclass

from fednpg.arrays import Saved
from fednpg.config import Learning, validated
from fednpg.errors import InputError
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
from fednpg.storage.files import make_subfolder, write_atomically
from fednpg.storage.tensors import load_tree, save_tree


@dataclass(frozen=True)
class Checkpoint:
    learning: Learning
    spaces: Spaces
    server: Saved
    agents: Saved  # empty for sites, which keep their own

    @property
    def done(self) -> int:
        """The iterations that it comes after."""
        return int(self.server["shared"]["iteration"]) - 1

    def write(self, folder: RunFolder) -> None:
        """The agents' file has a new name each time, so that a crash leaves a pair that matches."""
        current = folder.private / _agents_file(self.done)
        if self.agents:
            make_subfolder(folder.private, private=True)
            if not (ignore := folder.private / ".gitignore").exists():
                write_atomically(ignore, b"*\n")
            save_tree(current, "agents' state", self.agents, None, private=True)
        details = {"learning": self.learning.model_dump(), "spaces": self.spaces.describe()}
        save_tree(folder.checkpoint, "checkpoint", {"server": self.server}, details, private=True)
        if self.agents:
            for older in set(folder.private.glob(_agents_file("*"))) - {current}:
                older.unlink()

    @classmethod
    def read(cls, folder: RunFolder) -> "Checkpoint":
        """A folder that was shared without its private part gives no agents."""
        tree, details = load_tree(folder.checkpoint, "checkpoint")
        try:
            learning = validated(Learning, details["learning"])
            spaces = Spaces.from_description(details["spaces"])
            found = cls(learning, spaces, tree["server"], tree.get("agents", {}))
            apart = folder.private / _agents_file(found.done)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{folder.checkpoint} is damaged: {error}") from error
        if not apart.exists():
            return found
        return cls(learning, spaces, found.server, load_tree(apart, "agents' state")[0])


def _agents_file(done: int | str) -> str:
    return f"agents-{done}.safetensors"
