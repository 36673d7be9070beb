"""What a site keeps of a federation: what it sent, its own metrics, and the latest policy."""

import json
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fednpg import trees
from fednpg.aggregation.privacy import privacy_of
from fednpg.arrays import Saved
from fednpg.config import Settings, validated
from fednpg.engines.base import LATE_ID, RUN_ID
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.returns import means
from fednpg.policy.saved import Policy, StoredPolicy
from fednpg.policy.spaces import Spaces
from fednpg.runs import trust
from fednpg.runs.checkpoint import POLICY_SECONDS
from fednpg.runs.folder import RunFolder, RunRecord, write_guarantee
from fednpg.runs.metrics import Metrics, read_metrics
from fednpg.runs.watchers import LOG_SECONDS, draw_curve
from fednpg.storage.files import as_path, check_replaceable, naming, new_folder, write_atomically
from fednpg.storage.tensors import load_tree, save_tree

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent, Work
    from fednpg.federation.client import Client

_PART = "personal part"

log = logging.getLogger(__name__)


@dataclass(repr=False)
class Joined:
    """A site's part in a run."""

    path: Path | None  # the site's folder
    policy: Policy | None = None  # the latest that it was sent
    metrics: list[Metrics] = field(default_factory=list)  # of its own batches
    messages: Counter[str] = field(default_factory=Counter)  # that it sent, by kind
    sizes: Counter[str] = field(default_factory=Counter)  # their bytes
    saved: list[str] = field(default_factory=list)  # the files of its folder that are up to date

    def __repr__(self) -> str:
        return (
            f"Joined({self.path}, {len(self.metrics)} batches, {self.sizes.total():,} bytes sent)"
        )


class SiteRecord:
    def __init__(
        self,
        folder: RunFolder | None,
        own: dict[str, object],
        sent: Path | None,
        network: str | None,
    ) -> None:
        """`own` is the settings that say what the site's environment is. `sent` is its log."""
        self._folder, self._own, self._sent = folder, own, sent
        self.joined = Joined(folder.path if folder else None)
        self.on_policy: Callable[[Policy], None] | None = None
        self._run: str | None = None  # the id of the run that all this is of
        if folder and folder.config.exists():
            self.joined.metrics = read_metrics(folder.metrics)
            if (folder.path / RUN_ID).exists():
                self._run = (folder.path / RUN_ID).read_text().strip()
            if folder.policy.exists():
                self.joined.policy = StoredPolicy.read(folder.policy).policy(network)
        self._client: Client | None = None
        self._work: Work | None = None  # the batch that has no line of metrics yet
        self._shared: object = None  # the state whose policy it has
        self._part: Saved = {}  # the personal one, which is in that policy
        self._up = self._down = 0  # since the last line
        self._clock = self._shown = self._written = time.monotonic()

    def greeted(self, hello: bytes) -> None:
        self._tally("Hello", len(hello))

    def welcomed(self, run: str) -> None:
        """A folder goes on only with its own run, since another would replace its policy."""
        self._log_batch()
        folder, joined = self._folder, self.joined
        if run != self._run and not folder:
            joined.metrics = []
        elif run != self._run and folder and (joined.policy or joined.metrics):
            if self._run or not run.startswith(LATE_ID):
                raise InputError(
                    f"{folder.path} holds what this site took from another run than the server's; "
                    "choose another --out, or have the server resume that run"
                )
            _copy(folder, folder.path / f"earlier-{run[-8:]}")
        self._run = run
        if folder and folder.config.exists():
            folder.rewrite_metrics(joined.metrics)  # without a line that a crash cut short

    def started(self, agent: "Agent") -> None:
        """It gets back the personal part that it had in this run."""
        if self._folder and self.joined.policy and self._folder.part.exists():
            saved = load_tree(self._folder.part, _PART)[0]
            agent.keep(code=trees.restored(agent.state.code, saved))

    def replied(self, client: "Client", request: bytes, reply: bytes) -> None:
        if client.agent.work is not self._work:
            self._log_batch()
        if client is not self._client:
            self._client, self._shared = client, client.agent.spec.states.initial
            self._describe(client.agent)
        self._work = client.agent.work
        self._up, self._down = self._up + len(reply), self._down + len(request)
        self._tally(messages.kind(reply).__name__, len(reply))
        self._take_policy(wait=POLICY_SECONDS)

    def close(self) -> None:
        """The policy is written first, since it matters most if the disk is filling."""
        folder, joined = self._folder, self.joined
        self._take_policy(wait=0)
        if folder and joined.policy:
            joined.saved.append(folder.policy.name)
        self._log_batch()
        if folder and joined.metrics:
            folder.rewrite_metrics(joined.metrics)  # an earlier line may have been cut short
            joined.saved.append(folder.metrics.name)
            draw_curve(joined.metrics, folder.curve)
            joined.saved.append(folder.curve.name)

    def _describe(self, agent: "Agent") -> None:
        """As a run of one agent, which `evaluate`, `report` and `--config` can read."""
        if self._folder:
            learning = agent.spec.learning
            alone = {"agents": 1, "steps": learning.steps_of(agent.index), "secure": None}
            alone |= {"robust": False, "honest": None, "own_pace": None}
            settings = validated(Settings, learning.values() | alone | self._own)
            seals = trust.seals_of_code(settings)
            self._folder.write_record(
                RunRecord.new(agent.spec.network.size, site=True, seals=seals)
            )
            write_atomically(self._folder.path / RUN_ID, f"{self._run}\n".encode())
            write_guarantee(self._folder.guarantee, learning)
            self._folder.write_settings(settings)

    def _take_policy(self, wait: float) -> None:
        if (client := self._client) is None:
            return
        shared, spec, joined = client.replica.shared, client.agent.spec, self.joined
        learning = spec.learning
        if shared is not self._shared:
            batch = joined.metrics[-1].env_steps / len(joined.metrics) if joined.metrics else 0
            batch = privacy_of(learning).released_size(batch)
            samples = (shared.iteration - 1) * learning.agents * batch  # an estimate
            own = client.agent.own(shared.parameters)
            self._shared, self._part = shared, trees.saved(client.agent.state.code)
            wrappers = validated(Settings, self._own).wrapper
            joined.policy = replace(spec.policy(shared, samples), parameters=own, wrappers=wrappers)
            if self.on_policy:
                self.on_policy(joined.policy)
        if self._folder and joined.policy and time.monotonic() - self._written >= wait:
            joined.policy.write(self._folder.policy)
            if self._part:
                self._folder.make_private()
                save_tree(self._folder.part, _PART, self._part, None, private=True)
            self._written = time.monotonic()

    def _log_batch(self) -> None:
        (work, client), self._work = (self._work, self._client), None
        before, self._clock = self._clock, time.monotonic()
        if work is None or client is None:
            return
        history, agent = self.joined.metrics, client.agent
        mean_return, info = means(work.tally, agent.spec.learning.measured)
        totals = history[-1] if history else Metrics.before_any()
        history.append(
            Metrics(
                iteration=len(history) + 1,
                return_mean=mean_return,
                episodes=int(work.tally[0, 0]),
                kl=work.effect.kl,
                agents=(agent.index,),
                env_steps=totals.env_steps + work.steps,
                bytes_up=totals.bytes_up + self._up,
                bytes_down=totals.bytes_down + self._down,
                seconds=round(totals.seconds + self._clock - before, 4),
                gain=work.effect.gain,
                agent_returns=(mean_return,),
                info=info,
                mean_over="agents",
            )
        )
        self._up = self._down = 0
        if self._folder:
            self._folder.append_metrics(history[-1])

    def _tally(self, kind: str, size: int) -> None:
        joined = self.joined
        joined.messages[kind] += 1
        joined.sizes[kind] += size
        if self._sent:
            line = {"time": round(time.time(), 3), "kind": kind, "bytes": size}
            with naming(self._sent), self._sent.open("a") as file:
                print(json.dumps(line), file=file)
        if time.monotonic() - self._shown >= LOG_SECONDS:
            self._shown, total = time.monotonic(), f"{joined.sizes.total():,}"
            log.info(
                "sent terms of %d batches, and %s bytes in all", joined.messages["Census"], total
            )


@contextmanager
def site_record(
    out: str | Path | None,
    sent: str | Path | None,
    own: dict[str, object],
    spaces: Spaces,
    network: str | None,
) -> Iterator[SiteRecord]:
    """A site's folder is carried on. Whatever ends the block, the folder is then current."""
    folder, path = None if out is None else RunFolder(out), None if sent is None else as_path(sent)
    if path and path.is_file():
        check_replaceable(path, "a site's log", _is_log)
    with ExitStack() as stack:
        if folder:
            if not (
                folder.config.exists() and folder.record.exists() and folder.read_record().site
            ):
                folder.check_unused()
            elif (
                folder.policy.exists()
                and (kept := StoredPolicy.read(folder.policy).spaces) != spaces
            ):
                raise InputError(f"{folder.policy} has {kept}, but the site has {spaces}")
            stack.enter_context(folder.locked())
        if path:
            path.touch()
        record = SiteRecord(folder, own, path, network)
        stack.callback(record.close)
        yield record


def _copy(folder: RunFolder, to: Path) -> None:
    """Of a folder with no id, for nothing proves that the server's run is the same."""
    files = folder.record, folder.config, folder.metrics, folder.policy, folder.guarantee
    if not to.exists():
        with new_folder(to) as draft:
            for file in filter(Path.exists, files):
                shutil.copy2(file, draft)


def _is_log(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError, TypeError):
        return set(json.loads(file.readline(200))) == {"time", "kind", "bytes"}
    return False
