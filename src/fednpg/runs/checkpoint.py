"""Keeping a run on disk: its latest policy, and a checkpoint.

An agent's state holds its recent observations, actions and rewards, so it is kept apart.
"""

import time
from collections import deque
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
from fednpg.policy.earlier import earlier_file
from fednpg.policy.saved import Policy, StoredPolicy, load, personal_file
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
from fednpg.storage.chunks import delete_other_chunks, read_chunks, write_chunks
from fednpg.storage.tensors import load_tree, save_tree

POLICY_SECONDS = 0.5  # between two writes of the policy while a run goes on
# A checkpoint is due after this long, however few iterations there were: a plant's can take days.
CHECKPOINT_SECONDS = 60.0
_MOST_WAITING = 8  # Training waits for the disk once so many policies do.


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on after an iteration."""

    learning: Learning
    spaces: Spaces
    server: Saved
    agents: Saved  # empty for sites, which keep their own
    went_back_to: int | None = None  # the earlier iteration whose policy it holds, if any

    @property
    def done(self) -> int:
        """The number of iterations that were complete when it was made."""
        return int(self.server["shared"]["iteration"]) - 1

    def write(self, folder: RunFolder) -> None:
        """Write the agents' state and then the server's, in place of the earlier checkpoint."""
        # The agents' file has a new name each time, so that a crash leaves a pair that matches.
        current = folder.private / _agents_file(self.done)
        if self.agents:
            folder.make_private()
            write_chunks(self.agents, folder.replay)
            save_tree(current, "agents' state", self.agents, None, private=True)
        details: Saved = {"learning": self.learning.model_dump(), "spaces": self.spaces.describe()}
        if self.went_back_to is not None:
            details["went_back_to"] = self.went_back_to
        save_tree(folder.checkpoint, "checkpoint", {"server": self.server}, details, private=True)
        if self.agents:
            for older in set(folder.private.glob(_agents_file("*"))) - {current}:
                older.unlink()
            delete_other_chunks(self.agents, folder.replay)

    @classmethod
    def read(cls, folder: RunFolder) -> "Checkpoint":
        """Read a run's checkpoint. A folder shared without its private part gives no agents."""
        tree, details = load_tree(folder.checkpoint, "checkpoint")
        try:
            checkpoint = cls(
                learning=validated(Learning, details["learning"]),
                spaces=Spaces.from_description(details["spaces"]),
                server=tree["server"],
                agents=tree.get("agents", {}),
                went_back_to=details.get("went_back_to"),
            )
            agents_path = folder.private / _agents_file(checkpoint.done)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{folder.checkpoint} is damaged: {error}") from error
        if not agents_path.exists():
            return checkpoint
        agents, _ = load_tree(agents_path, "agents' state")
        try:
            read_chunks(agents, folder.replay)
        except InputError as error:
            raise InputError(
                f"{error}; to go on with agents that start afresh, move {folder.private} away"
            ) from None
        return replace(checkpoint, agents=agents)


def _agents_file(done: int | str) -> str:
    return f"agents-{done}.safetensors"


def personal_policies(common: Policy, agents: Saved) -> dict[int, Policy]:
    """Return the policy of each agent whose saved state has a personal part."""
    policies = {}
    for agent, saved in agents.items():
        part = saved["state"].get("code") if saved else None
        if part:
            policies[int(agent)] = common.with_code(part["policy"])
    return policies


def go_back(
    folder: RunFolder, server: Server, agents: Saved, iteration: int, network: str | None
) -> None:
    """Give a restored server, and its agents' saved states, the policy of an earlier iteration.

    The policy that they leave is kept for good, and so is the one that they return to.
    """
    earlier = load(folder.path, network, iteration=iteration)
    with_codes = personal_policies(server.policy(), agents)
    earlier_own = {agent: load(folder.path, network, agent, iteration) for agent in with_codes}
    latest = [(server.policy(), with_codes), (earlier, earlier_own)]
    if folder.policy.exists():  # After a crash, this one can be ahead of the checkpoint.
        latest.append((load(folder.policy, network), {}))
    for common, own in latest:
        file = earlier_file(folder.path, common.iterations, left_behind=True)
        if not file.exists():
            write_personal(own, file)
            common.write(file)

    server.go_back_to(earlier)
    for agent, policy in earlier_own.items():
        agents[str(agent)]["state"]["code"]["policy"] = earlier.code_of(policy)


def write_personal(policies: Mapping[int, Policy], common: Path) -> None:
    """Write the agents' personal policies that go with the common policy's file.

    They go in the folder of the agents' state, which a run makes before its first iteration.
    """
    for agent, policy in policies.items():
        policy.write(personal_file(common, agent))


class CheckpointWriter:
    """Saves the last iteration that was completed, whatever has happened since."""

    def __init__(
        self,
        folder: RunFolder,
        learning: Learning,
        engine: Engine,
        server: Server,
        went_back_to: int | None = None,
    ) -> None:
        self.went_back_to = went_back_to  # It is None again after the next iteration.
        self._folder = folder
        self._learning = learning
        self._engine = engine
        self._server = server
        self._latest = server.policy(), server.save()
        self._thread = ThreadPoolExecutor(1)
        self._writing: deque[Future[None]] = deque()
        self._policy_written_at = 0.0
        self._checkpointed_at = time.monotonic()
        self._saved_before = 0  # The last checkpoint had the state from before this iteration.
        # After a crash, the policy on disk can be ahead of the checkpoint.
        self._iterations_on_disk = 0
        with suppress(InputError):
            self._iterations_on_disk = StoredPolicy.read(folder.policy).iterations

    @property
    def policy(self) -> Policy:
        """The policy after the last complete iteration."""
        policy, _ = self._latest
        return policy

    @property
    def overdue(self) -> bool:
        """Whether so much time has passed that a checkpoint is due."""
        return time.monotonic() - self._checkpointed_at >= CHECKPOINT_SECONDS

    def note_iteration(self) -> None:
        """Take the server's state after an iteration that is complete and logged."""
        self.went_back_to = None
        # One assignment sets both, so that an interrupt cannot leave them an iteration apart.
        self._latest = self._server.policy(), self._server.save()
        # Training need not wait for the disk. But an error there, such as a full one, ends the run.
        while self._writing and (self._writing[0].done() or len(self._writing) > _MOST_WAITING):
            self._writing.popleft().result()
        if not self._learning.personal:  # The agents' own policies are known only at checkpoints.
            self._writing.append(self._thread.submit(self._folder.keep_earlier, self.policy))
        if time.monotonic() - self._policy_written_at >= POLICY_SECONDS:
            self._writing.append(self._thread.submit(self._write, self.policy))
            self._policy_written_at = time.monotonic()

    def keep_policy(self, final: bool = False) -> None:
        """Write the policy now. Only a `final` one replaces a later policy that a crash left."""
        wait(self._writing)
        self._write(self.policy, final)

    def checkpoint(self) -> None:
        """Write a checkpoint, and the agents' personal policies."""
        policy, server = self._latest
        self._folder.sync_metrics()  # A checkpoint must never be ahead of its metrics.
        agents = self._engine.save(policy.iterations + 1, since=self._saved_before)
        Checkpoint(self._learning, policy.spaces, server, agents, self.went_back_to).write(
            self._folder
        )
        self._saved_before = policy.iterations + 1
        self._checkpointed_at = time.monotonic()
        own = personal_policies(policy, agents)
        write_personal(own, self._folder.policy)
        if self._learning.personal or not policy.iterations:
            wait(self._writing)
            self._folder.keep_earlier(policy, own)

    def rescue(self) -> None:
        """Save the run after an error or interrupt. With an agent lost, the checkpoint stays."""
        with suppress(OSError):
            self.keep_policy()
        with suppress(OSError, FedNPGError):
            self._engine.halt()
            self.checkpoint()

    def _write(self, policy: Policy, final: bool = False) -> None:
        if final or policy.iterations >= self._iterations_on_disk:
            policy.write(self._folder.policy)
