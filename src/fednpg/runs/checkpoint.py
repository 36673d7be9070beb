"""Keeping a run on disk: its latest policy, and a checkpoint.

An agent's state holds its recent observations, actions and rewards, so it is kept apart.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fednpg.arrays import Saved
from fednpg.config import Learning, validated
from fednpg.engines.base import Engine
from fednpg.errors import FedNPGError, InputError
from fednpg.federation.server import Server
from fednpg.policy.saved import Policy, StoredPolicy, personal_file
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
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
            folder.make_private()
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


def personal_policies(common: Policy, agents: Saved) -> dict[int, Policy]:
    """Of those agents whose saved state has a personal part."""
    parts = {int(agent): it["state"].get("code") for agent, it in agents.items() if it}
    return {
        agent: replace(common, parameters=common.parameters + part["policy"])
        for agent, part in parts.items()
        if part
    }


def write_personal(policies: Mapping[int, Policy], common: Path) -> None:
    """Beside the agents' state, which a run writes before its first iteration."""
    for agent, policy in policies.items():
        policy.write(personal_file(common, agent))


POLICY_SECONDS = 0.5  # between two writes of the policy while a run goes on
CHECKPOINT_SECONDS = 60.0  # however few iterations there were, since a plant's can take days


class CheckpointWriter:
    """It saves the last iteration that was completed, whatever has happened since."""

    def __init__(
        self, folder: RunFolder, learning: Learning, engine: Engine, server: Server
    ) -> None:
        self._folder, self._learning, self._engine, self._server = folder, learning, engine, server
        self._latest = server.policy(), server.save()
        self._thread, self._written = ThreadPoolExecutor(1), 0.0
        self._checkpointed = time.monotonic()
        self._writing: list[Future[None]] = []
        self._on_disk = 0  # after a crash, the policy there can be ahead of the checkpoint
        with suppress(InputError):
            self._on_disk = StoredPolicy.read(folder.policy).iterations

    @property
    def policy(self) -> Policy:
        return self._latest[0]

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._checkpointed >= CHECKPOINT_SECONDS

    def note_iteration(self) -> None:
        """An iteration is complete, and logged."""
        self._latest = self._server.policy(), self._server.save()
        if time.monotonic() - self._written >= POLICY_SECONDS:
            for earlier in self._writing:
                earlier.result()  # its error, such as a full disk, ends the run
            # Training need not wait for the disk.
            self._writing = [self._thread.submit(self._write, self.policy)]
            self._written = time.monotonic()

    def keep_policy(self, final: bool = False) -> None:
        wait(self._writing)
        self._write(self.policy, final)

    def checkpoint(self) -> None:
        policy, server = self._latest
        self._folder.sync_metrics()  # a checkpoint must never be ahead of its metrics
        agents = self._engine.save(policy.iterations + 1)
        Checkpoint(self._learning, policy.spaces, server, agents).write(self._folder)
        self._checkpointed = time.monotonic()
        write_personal(personal_policies(policy, agents), self._folder.policy)

    def rescue(self) -> None:
        """After an error or an interrupt. If an agent is lost, the last checkpoint stays."""
        with suppress(OSError):
            self.keep_policy()
        with suppress(OSError, FedNPGError):
            self._engine.halt()
            self.checkpoint()

    def _write(self, policy: Policy, final: bool = False) -> None:
        if final or policy.iterations >= self._on_disk:
            policy.write(self._folder.policy)
