"""What a site keeps of a federation: what it sent, its own metrics, and the latest policy."""

import json
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fednpg import limits, trees
from fednpg.aggregation.privacy import privacy_of
from fednpg.arrays import Saved
from fednpg.collectors.fallback import Account, FallbackRecord
from fednpg.config import Settings, validated
from fednpg.engines.base import LATE_ID, RUN_ID
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.returns import means
from fednpg.federation.standing import Standing
from fednpg.policy.saved import Policy, StoredPolicy
from fednpg.policy.spaces import Spaces
from fednpg.runs import trust
from fednpg.runs.checkpoint import CHECKPOINT_SECONDS, POLICY_SECONDS
from fednpg.runs.folder import RunFolder, RunRecord, write_guarantee
from fednpg.runs.metrics import Metrics, read_metrics
from fednpg.runs.status import StatusWriter
from fednpg.runs.watchers import LOG_SECONDS, draw_curve
from fednpg.storage.chunks import delete_other_chunks, read_chunks, write_chunks
from fednpg.storage.files import as_path, check_replaceable, naming, new_folder, write_atomically
from fednpg.storage.tensors import load_tree, save_tree

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent, Work
    from fednpg.federation.client import Client
    from fednpg.sites.site import Site

_PART = "personal part"  # This is the kind of file in which a site keeps its code.
_STEPS = "replay critic"  # This is the kind in which it keeps its steps.
_ACCOUNT = "fallback's account"
_RUN_ID_SUFFIX = 8  # This many characters of a run's id go into the name of a folder's copy.
_LONGEST_LOG_LINE = 200

log = logging.getLogger(__name__)


@dataclass(repr=False)
class Joined:
    """A site's part in a run.

    Attributes:
        path: The site's folder, if it has one.
        policy: The latest policy that the site was sent.
        metrics: The metrics of the site's own batches.
        messages: How many messages the site sent, by their kind.
        sizes: How many bytes those had, by their kind.
        saved: The names of the files in the site's folder that are up to date.
    """

    path: Path | None
    policy: Policy | None = None
    metrics: list[Metrics] = field(default_factory=list)
    messages: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    saved: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return (
            f"Joined({self.path}, {len(self.metrics)} batches, {self.sizes.total():,} bytes sent)"
        )


class SiteRecord:
    """The observer of a `Site`, which keeps `joined` and the site's folder up to date.

    Args:
        folder: The site's folder, if it has one. What it holds already is carried on.
        env_settings: The settings that say what the site's environment is.
        message_log: A file that gets a JSON line for each message sent.
        network: The site's copy of the network, with which a stored policy is loaded.

    Attributes:
        joined: What the site has sent and received so far.
        on_policy: A function that is called with each new policy.
        site: The site, once there is one, which tells whether it is connected.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        env_settings: dict[str, object],
        message_log: Path | None,
        network: str | None,
    ) -> None:
        self.joined = Joined(folder.path if folder else None)
        self.on_policy: Callable[[Policy], None] | None = None
        self.site: Site | None = None
        self._name = ""
        self._fallback: FallbackRecord | None = None
        self._written_account: Account | None = None
        self._folder = folder
        self._env_settings = env_settings
        self._message_log = message_log
        self._run_id: str | None = None
        if folder and folder.config.exists():
            self._read_folder(folder, network)

        self._client: Client | None = None
        self._unlogged_work: Work | None = None  # This batch has no line of metrics yet.
        # `joined.policy` was made from this shared state and this personal part.
        self._shared: object = None
        self._personal_part: Saved = {}
        # The bytes are counted since the last line of metrics.
        self._bytes_up = 0
        self._bytes_down = 0

        now = time.monotonic()
        self._batch_logged_at = now
        self._progress_shown_at = now
        self._policy_written_at = now
        self._steps_written_at = now
        self._written_before = 0  # The folder has the chunks of steps from before this iteration.

    def watch(self, name: str, fallback: FallbackRecord | None) -> None:
        """Take the site's name and its fallback, which goes on from any account in the folder."""
        if fallback and self._folder:
            read_account(self._folder, fallback)
        self._fallback = fallback
        self._name = name

    def standings(self) -> list[Standing]:
        """Tell how the site is doing, and store its fallback's account. Any thread may call it."""
        if not self._name:
            return []
        fallback = self._fallback
        if self._folder and fallback and fallback.account is not self._written_account:
            self._written_account = fallback.account
            with suppress(OSError):  # The site's other files report a full disk.
                write_account(self._folder, fallback)
        return [self._standing()]

    def _standing(self) -> Standing:
        agent = self._client.agent if self._client else None
        standing = Standing.of(self._name, agent, self._fallback)
        return replace(standing, connected=bool(self.site and self.site.is_connected))

    def greeted(self, hello: bytes) -> None:
        """Count the greeting among the messages sent."""
        self._count_message("Hello", len(hello))

    def welcomed(self, run: str) -> None:
        """Go on with the run whose id is `run`, or refuse it if the folder holds another."""
        self._log_batch()
        if run != self._run_id:
            self._change_run(run)
        if self._folder and self._folder.config.exists():
            # Writing the metrics anew drops a line that a crash cut short.
            self._folder.rewrite_metrics(self.joined.metrics)

    def started(self, agent: "Agent") -> None:
        """Give a new agent the personal part and the stored steps that the site had in this run."""
        self._write_steps()
        if self._folder and self.joined.policy and self._folder.critic.exists():
            saved, _ = load_tree(self._folder.critic, _STEPS)
            read_chunks(saved, self._folder.replay)
            agent.critic.restore(saved)
        if self._folder and self.joined.policy and self._folder.part.exists():
            saved = load_tree(self._folder.part, _PART)[0]
            agent.keep(code=trees.restored(agent.state.code, saved))

    def replied(self, client: "Client", request: bytes, reply: bytes) -> None:
        """Count an exchange, log the last batch if a new one has begun, and take any new policy."""
        if client.agent.work is not self._unlogged_work:
            self._log_batch()
        if client is not self._client:
            self._client = client
            self._shared = client.agent.spec.states.initial
            self._write_description(client.agent)
        self._unlogged_work = client.agent.work
        self._bytes_up += len(reply)
        self._bytes_down += len(request)
        self._count_message(messages.kind(reply).__name__, len(reply))
        self._take_policy(write_after=POLICY_SECONDS)
        # A server that resumes goes back to an earlier iteration.
        self._written_before = min(self._written_before, client.replica.shared.iteration)
        if time.monotonic() - self._steps_written_at >= CHECKPOINT_SECONDS:
            self._write_steps()

    def close(self) -> None:
        """Bring the folder up to date, and list each file in `joined.saved` once it is."""
        folder = self._folder
        joined = self.joined
        # The policy is written first, since it matters most if the disk is filling.
        self._take_policy(write_after=0)
        if folder and joined.policy:
            joined.saved.append(folder.policy.name)
        self._write_steps()
        self._log_batch()
        if folder and joined.metrics:
            folder.rewrite_metrics(joined.metrics)  # An earlier line may have been cut short.
            joined.saved.append(folder.metrics.name)
            draw_curve(joined.metrics, folder.curve)
            joined.saved.append(folder.curve.name)
        if joined.metrics:
            for notice in self._standing().notices():
                log.warning("%s", notice)

    def _read_folder(self, folder: RunFolder, network: str | None) -> None:
        self.joined.metrics = read_metrics(folder.metrics)
        if (folder.path / RUN_ID).exists():
            self._run_id = (folder.path / RUN_ID).read_text().strip()
        if folder.policy.exists():
            self.joined.policy = StoredPolicy.read(folder.policy).policy(network)

    def _change_run(self, run: str) -> None:
        """Take up another run, unless that would replace the policy in the site's folder."""
        folder = self._folder
        if not folder:
            self.joined.metrics = []
        elif self.joined.policy or self.joined.metrics:
            if self._run_id or not run.startswith(LATE_ID):
                raise InputError(
                    f"{folder.path} holds what this site took from another run than the server's; "
                    "choose another --out, or have the server resume that run"
                )
            # The folder has no id, and the run began without one. Nothing proves that the two are
            # the same, so a copy of the folder is kept.
            _copy_folder(folder, folder.path / f"earlier-{run[-_RUN_ID_SUFFIX:]}")
        self._run_id = run

    def _write_description(self, agent: "Agent") -> None:
        """Describe the site as a run of one agent, for `evaluate`, `report` and `--config`."""
        folder = self._folder
        if not folder:
            return
        learning = agent.spec.learning
        alone = {
            "agents": 1,
            "steps": learning.steps_of(agent.index),
            "secure": None,
            "robust": False,
            "honest": None,
            "own_pace": None,
            "local_rule": None,
        }
        settings = validated(Settings, learning.values() | alone | self._env_settings)
        seals = trust.seals_of_code(settings)
        folder.write_record(RunRecord.new(agent.spec.network.size, site=True, seals=seals))
        write_atomically(folder.path / RUN_ID, f"{self._run_id}\n".encode())
        write_guarantee(folder.guarantee, learning)
        folder.write_settings(settings)

    def _take_policy(self, write_after: float) -> None:
        """Take the agent's latest policy, and write it if `write_after` seconds have passed."""
        if self._client is None:
            return
        if self._client.replica.shared is not self._shared:
            self._update_policy(self._client)
        is_due = time.monotonic() - self._policy_written_at >= write_after
        if self._folder and self.joined.policy and is_due:
            self._write_policy(self._folder, self.joined.policy)

    def _update_policy(self, client: "Client") -> None:
        shared = client.replica.shared
        agent = client.agent
        learning = agent.spec.learning
        # The site sees only its own batches, so it estimates the run's samples from their size.
        history = self.joined.metrics
        batch_size = history[-1].env_steps / len(history) if history else 0
        batch_size = privacy_of(learning).released_size(batch_size)
        samples = (shared.iteration - 1) * learning.agents * batch_size

        parameters = agent.behaviour(shared).parameters
        self._shared = shared
        self._personal_part = trees.saved(agent.state.code)
        wrappers = validated(Settings, self._env_settings).wrapper
        shared_policy = agent.spec.policy(shared, samples)
        self.joined.policy = replace(shared_policy, parameters=parameters, wrappers=wrappers)
        if self.on_policy:
            self.on_policy(self.joined.policy)
        if self._folder:
            self._folder.keep_earlier(self.joined.policy)

    def _write_policy(self, folder: RunFolder, policy: Policy) -> None:
        policy.write(folder.policy)
        if self._personal_part:
            folder.make_private()
            save_tree(folder.part, _PART, self._personal_part, None, private=True)
        self._policy_written_at = time.monotonic()

    def _write_steps(self) -> None:
        """Under replay, write the steps that the agent keeps, and its part of the critic."""
        folder = self._folder
        client = self._client
        self._steps_written_at = time.monotonic()
        if not (folder and client and self.joined.policy and client.agent.has_experience):
            return
        saved = client.agent.critic.save(since=self._written_before)
        folder.make_private()
        write_chunks(saved, folder.replay)
        save_tree(folder.critic, _STEPS, saved, None, private=True)
        delete_other_chunks(saved, folder.replay)
        self._written_before = client.replica.shared.iteration

    def _log_batch(self) -> None:
        """Add a line of metrics for the batch that has none yet, if there is such a batch."""
        work = self._unlogged_work
        self._unlogged_work = None
        began = self._batch_logged_at
        self._batch_logged_at = time.monotonic()
        if work is None or self._client is None:
            return

        agent = self._client.agent
        history = self.joined.metrics
        totals = history[-1] if history else Metrics.before_any()
        mean_return, info = means(work.tally, agent.spec.learning.measured)
        episodes, _ = work.tally[0]  # The first row is the count and the sum of the returns.
        metrics = Metrics(
            iteration=len(history) + 1,
            return_mean=mean_return,
            episodes=int(episodes),
            kl=work.effect.kl,
            agents=(agent.index,),
            env_steps=totals.env_steps + work.steps,
            bytes_up=totals.bytes_up + self._bytes_up,
            bytes_down=totals.bytes_down + self._bytes_down,
            seconds=round(totals.seconds + self._batch_logged_at - began, 4),
            gain=work.effect.gain,
            agent_returns=(mean_return,),
            info=info,
            mean_over="agents",
        )
        metrics = metrics.with_standings([self._standing()])
        history.append(metrics)
        self._bytes_up = 0
        self._bytes_down = 0
        if self._folder:
            self._folder.append_metrics(metrics)

    def _count_message(self, kind: str, size: int) -> None:
        """Count a message of `size` bytes, log it, and now and then show the totals."""
        joined = self.joined
        joined.messages[kind] += 1
        joined.sizes[kind] += size
        if self._message_log:
            line = {"time": round(time.time(), 3), "kind": kind, "bytes": size}
            with naming(self._message_log), self._message_log.open("a") as file:
                print(json.dumps(line), file=file)
        if time.monotonic() - self._progress_shown_at >= LOG_SECONDS:
            self._progress_shown_at = time.monotonic()
            batches = joined.messages[messages.Counts.__name__]
            total = f"{joined.sizes.total():,}"
            log.info("sent terms of %d batches, and %s bytes so far", batches, total)


@contextmanager
def site_record(
    out: str | Path | None,
    message_log: str | Path | None,
    env_settings: dict[str, object],
    spaces: Spaces,
    network: str | None,
) -> Iterator[SiteRecord]:
    """Lock the site's folder `out`, and yield a `SiteRecord` that carries it on.

    Whatever ends the block, the folder is then up to date. It is refused if it holds anything but
    the files of a site with these `spaces`. The other arguments are as for `SiteRecord`.
    """
    folder = None if out is None else RunFolder(out)
    log_path = None if message_log is None else as_path(message_log)
    if log_path and log_path.is_file():
        check_replaceable(log_path, "a site's log", _is_message_log)
    with ExitStack() as stack:
        if folder:
            _check_folder(folder, spaces)
            stack.enter_context(folder.locked())
        if log_path:
            log_path.touch()
        record = SiteRecord(folder, env_settings, log_path, network)
        stack.callback(record.close)
        if folder:
            stack.enter_context(StatusWriter(folder.status, record.standings))
        yield record


def write_account(folder: RunFolder, fallback: FallbackRecord) -> None:
    """Store a fallback's account in the site's folder, with what it is an account of."""
    details = {"name": fallback.name, "limits": dict(fallback.limits), "shadow": fallback.shadow}
    save_tree(folder.account, _ACCOUNT, trees.saved(fallback.account), details, private=True)


def read_account(folder: RunFolder, fallback: FallbackRecord) -> None:
    """Give a fallback the stored account, unless that is of another controller or other costs."""
    if folder.account.exists():
        saved, details = load_tree(folder.account, _ACCOUNT)
        if details["name"] == fallback.name and list(details["limits"]) == list(fallback.limits):
            fallback.restore(saved)
        if details["shadow"] and not fallback.shadow:
            log.warning("this site was in shadow, and now lets the policy act")


def check_safeguards(out: str | Path | None, limit: Sequence[str], fallback_is_set: bool) -> None:
    """Refuse a restart that leaves out, perhaps by mistake, a safeguard that the site had.

    `fallback_is_set` is whether the site has a fallback now, or its owner has asked for none.
    """
    folder = RunFolder(out) if out else None
    if folder is None or not (folder.account.exists() or folder.record.exists()):
        return
    had: list[str] = []
    if folder.account.exists():
        _, details = load_tree(folder.account, _ACCOUNT)
        if not fallback_is_set:
            raise InputError(
                f"the site in {folder.path} has the fallback {details['name']!r:.200}; give it "
                'again, or go on without one by giving "none" as the fallback'
            )
        had += details["limits"]
    if folder.config.exists():
        had += folder.read_settings().limits_of(0)
    for key in had:
        if key not in limits.parsed(limit):
            raise InputError(
                f"the site in {folder.path} has a limit on {key!r:.100}; give it again, or go on "
                "without it by giving inf as its value"
            )


def _check_folder(folder: RunFolder, spaces: Spaces) -> None:
    """Refuse a folder that is neither unused nor that of a site with these spaces."""
    is_a_sites = folder.config.exists() and folder.record.exists() and folder.read_record().site
    if not is_a_sites:
        folder.check_unused()
    elif folder.policy.exists():
        stored_spaces = StoredPolicy.read(folder.policy).spaces
        if stored_spaces != spaces:
            raise InputError(f"{folder.policy} has {stored_spaces}, but the site has {spaces}")


def _copy_folder(folder: RunFolder, destination: Path) -> None:
    """Copy a site's main files to a new folder, unless that exists already."""
    if destination.exists():
        return
    files = folder.record, folder.config, folder.metrics, folder.policy, folder.guarantee
    with new_folder(destination) as draft:
        for file in files:
            if file.exists():
                shutil.copy2(file, draft)


def _is_message_log(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError, TypeError):
        first_line = json.loads(file.readline(_LONGEST_LOG_LINE))
        return set(first_line) == {"time", "kind", "bytes"}
    return False
