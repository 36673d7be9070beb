"""The server's engine for sites: which agent each site is, how many must be there, and deadlines.

The connections live on an event loop in a thread of its own. The engine's public methods are called
from the server's thread, and hand that loop whatever touches a connection.
"""

import asyncio
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from threading import Thread
from typing import TypeVar

from fednpg.arrays import Saved
from fednpg.combinations import cohort_size, lockstep, quorum
from fednpg.config import MIN_SITES, Settings, validated
from fednpg.engines.base import LATE_ID, RUN_ID, Engine
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import breach, how_to_consent, smallest_sum
from fednpg.engines.grpc.credentials import Credentials
from fednpg.engines.grpc.hub import Hub, Link
from fednpg.engines.grpc.signed_keys import CertifiedIdentity
from fednpg.envs.checking import EnvCheck
from fednpg.errors import InputError
from fednpg.federation.cohort import Status
from fednpg.federation.spec import Spec
from fednpg.federation.standing import Standing
from fednpg.policy.spaces import Spaces
from fednpg.storage.files import write_atomically

Result = TypeVar("Result")

# Once the minimum of sites has joined, the start waits this long for the rest.
GATHER_SECONDS = 5.0
# A site's first reply may take this much longer than the timeout, since the site compiles first.
FIRST_REPLY_SECONDS = 30.0
# A site is expelled once it has sent a bad message in this many iterations in a row.
MAX_REFUSALS = 3

_STATUS_POLL_SECONDS = 0.005
_GATHER_POLL_SECONDS = 0.02
_RUN_ID_BYTES = 16

log = logging.getLogger(__name__)


class SitesEngine(Engine):
    """Agents at sites, which may join, leave and come back while the run goes on.

    Args:
        settings: The run's settings.
        address: Where to listen, as HOST:PORT.
        certs: The server's folder of certificates.
        roster: The file that lists the sites' names, in the order of their agents.
        resumed: Whether the run has begun before, so that an existing roster holds.
    """

    members = "sites"
    remote = True

    def __init__(
        self, settings: Settings, address: str, certs: Path, roster: Path, resumed: bool = True
    ) -> None:
        self._settings = settings
        self._address = address
        self._credentials = Credentials.read(certs)
        self._hub = Hub(self._credentials, settings.agents)

        self._roster_file = roster
        self._run_id_file = roster.with_name(RUN_ID)
        self.names: list[str] = _read_roster(roster)[: settings.agents] if resumed else []
        self._run_id = _run_id(self._run_id_file, had_sites=bool(self.names))
        # A new run starts with all its sites, and a resumed one with a majority.
        default_minimum = self._majority() if self.names else settings.agents
        self.minimum = quorum(settings, default_minimum)

        # `start` sets these two. The plan is what every site is told, apart from its own place.
        self._plan: wire.Welcome
        self._reply_limit = 0

        # These are the links that `available` last found, which the iteration in hand uses.
        self._links: dict[int, Link] = {}
        # These agents have not replied since they were welcomed.
        self._newcomers: set[int] = set()
        # An iteration has been tried if there was an exchange since `available` was last called.
        self._has_exchanged = False
        self._just_refused: set[int] = set()
        self._refusals_in_a_row: Counter[int] = Counter()

        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def open(self, expected: Spaces | None) -> list[EnvCheck]:
        """Open the port, wait for enough sites with the same spaces, and describe their tasks."""
        return self._run(self._gather(expected))

    def with_demos(self) -> dict[int, int]:
        """Return the available agents that have logs, each with its site's `min_sites`."""
        hellos = {agent: self._links[agent].hello for agent in self.available()}
        return {agent: hello.min_sites for agent, hello in hellos.items() if hello.demos}

    def start(self, spec: Spec, saved: Saved) -> None:
        """Fix what the sites will be told. The next `available` welcomes them."""
        why_lockstep = lockstep(spec.learning)
        if why_lockstep:
            log.warning("each iteration waits for every site's whole batch, since %s", why_lockstep)
        plan = {
            "run": self._run_id,
            "learning": spec.learning,
            "size": spec.network.size,
            # Each site's welcome has its own value of these two.
            "agent": 0,
            "least": 1,
        }
        self._plan = validated(wire.Welcome, plan)
        self._reply_limit = wire.largest_reply(spec)

    def available(self) -> list[int]:
        """Welcome any new sites, and return the agents that are connected and owe no reply."""
        if self._has_exchanged:
            # An agent that was not refused in the last iteration starts its count again.
            self._refusals_in_a_row = Counter(
                {agent: self._refusals_in_a_row[agent] for agent in self._just_refused}
            )
            self._just_refused = set()
            self._has_exchanged = False
        self._links = self._run(self._ready_links())
        return sorted(self._links)

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Send each agent its request, and return the replies that come before the deadline."""
        self._has_exchanged = True
        return self._run(self._exchange(requests))

    def statuses(self) -> Mapping[int, Status]:
        """Pause for a moment, and return the status of each site that samples at its own pace."""
        if not self._plan.learning.own_pace:
            return {}
        paced = {agent: link for agent, link in self._links.items() if not link.hello.seeded}
        if not paced:
            return {}

        async def after_a_pause() -> dict[int, Status]:
            await asyncio.sleep(_STATUS_POLL_SECONDS)
            return {agent: link.status for agent, link in paced.items()}

        return self._run(after_a_pause())

    def post(self, requests: Mapping[int, bytes]) -> None:
        """Send requests to sites that sample at their own pace, and do not wait for replies."""
        for agent, request in requests.items():
            self._loop.call_soon_threadsafe(self._links[agent].post, request)

    def refuse(self, agent: int, reason: str) -> None:
        """Warn that a site sent a bad message, and expel it if it keeps doing so."""
        name = self._links[agent].name
        log.warning("site %r (agent %d) is left out of this iteration: %s", name, agent, reason)
        self._just_refused.add(agent)
        self._refusals_in_a_row[agent] += 1
        if self._refusals_in_a_row[agent] >= MAX_REFUSALS:
            self.expel(agent, f"it keeps sending bad messages: {reason}")

    def expel(self, agent: int, reason: str) -> None:
        """End a site's connection, and tell it why."""
        self._loop.call_soon_threadsafe(self._links[agent].end, reason)

    def why_silent(self, agent: int) -> str:
        """Say whether a site that gave no reply has left, or is late."""
        link = self._links[agent]
        if link.has_ended:
            return f"site {link.name!r} left"
        return super().why_silent(agent)

    def vouch(self, agent: int, signed_key: bytes) -> None:
        """Raise `InputError` if the other sites would not accept this site's key for masks."""
        identity = CertifiedIdentity(self._credentials, self._hub.revocations, self._plan.digest())
        identity.check(signed_key, self._links[agent].name)

    def save(self, iteration: int, since: int) -> Saved:
        """Return nothing, because an agent's state stays at its site."""
        return {}

    def standings(self) -> list[Standing]:
        """Name the sites, and say which are connected. Any thread may call this."""
        connected = [link.name for link in self._hub.open_links()]
        names = dict.fromkeys([*self.names, *connected])
        return [Standing(name, connected=name in connected) for name in names]

    def close(self, finished: bool) -> None:
        """End every connection, close the port, and stop the event loop."""
        self._run(self._hub.stop(finished))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self, work: Coroutine[object, object, Result]) -> Result:
        """Run a coroutine on the event loop, and wait for its result."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # This matters if Ctrl-C has ended the wait.

    def _majority(self) -> int:
        return self._settings.agents // 2 + 1

    async def _gather(self, expected: Spaces | None) -> list[EnvCheck]:
        if expected is not None:
            self._hub.fix_spaces(expected)
        await self._hub.listen(self._address)
        text = "listening on %s; waiting for %d of %d sites"
        log.info(text, self._address, self.minimum, self._settings.agents)
        _warn_of_small_sums(self._settings)

        group = await self._wait_for_group()
        self._hub.fix_spaces(group[0].spaces)
        self.has_demos = any(link.hello.demos for link in group)
        return [EnvCheck(link.spaces, link.hello.discount) for link in group]

    async def _wait_for_group(self) -> list[Link]:
        """Wait for sites with the same spaces: all, or the minimum and any that soon follow."""
        last_too_few = time.monotonic()
        while True:
            group = self._hub.largest_group()
            if len(group) >= self._settings.agents:
                return group
            if len(group) < self.minimum:
                last_too_few = time.monotonic()
            elif time.monotonic() - last_too_few > GATHER_SECONDS:
                return group
            await asyncio.sleep(_GATHER_POLL_SECONDS)

    async def _ready_links(self) -> dict[int, Link]:
        """Bring the federation up to date with who is connected, and return the idle links."""
        self._hub.check_certificates()
        links = self._hub.open_links()
        self._update_minimums(links)
        self._welcome_new_sites(links)
        return {link.agent: link for link in links if link.agent is not None and not link.busy}

    def _update_minimums(self, links: Sequence[Link]) -> None:
        """Set the fewest sites of a sum and of an iteration, to suit the strictest site here."""
        insisted = max((smallest_sum(link.hello, self._plan.learning) for link in links), default=0)
        self.min_sites = max(Engine.min_sites, insisted)
        default_minimum = min(self._settings.agents, max(self._majority(), insisted))
        self.minimum = quorum(self._settings, default_minimum)

    def _welcome_new_sites(self, links: Sequence[Link]) -> None:
        """Give each connected site that has no place one, and store the roster."""
        new = sorted((link for link in links if link.agent is None), key=lambda link: link.name)
        if not new:
            return
        present = {link.name for link in links}
        for link in new:
            self._welcome(link, self._claim_place(link.name, present))
        write_atomically(self._run_id_file, f"{self._run_id}\n".encode())
        write_atomically(self._roster_file, json.dumps(self.names, indent=2).encode() + b"\n")

    def _claim_place(self, name: str, present: set[str]) -> int:
        """Return the agent that a site is to be, and enter it in the roster.

        A known name gets its old place. A new one gets a free place, or else an absent site's.
        """
        if name in self.names:
            return self.names.index(name)
        if len(self.names) < self._settings.agents:
            self.names.append(name)
            return len(self.names) - 1
        # The hub admits no more sites than there are places, so some site must be absent.
        agent = max(agent for agent, holder in enumerate(self.names) if holder not in present)
        self.names[agent] = name
        return agent

    def _welcome(self, link: Link, agent: int) -> None:
        """Tell a site which agent it is, and the run's plan."""
        link.agent = agent
        link.assembler.limit = self._reply_limit
        self._newcomers.add(agent)
        least = min(self.minimum, cohort_size(self._settings))
        welcome = self._plan.model_copy(update={"agent": agent, "least": least})
        objection = breach(link.hello, welcome)
        if objection:
            log.warning("site %r will leave: %s", link.name, objection)
        link.send(welcome.pack())

    async def _exchange(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        links = {agent: self._links[agent] for agent in requests}
        owed = {
            agent: link.ask(requests[agent]) for agent, link in links.items() if not link.has_ended
        }
        if owed:
            await asyncio.wait(owed.values(), timeout=self._settings.timeout)
        first_replies = [future for agent, future in owed.items() if agent in self._newcomers]
        if first_replies:
            await asyncio.wait(first_replies, timeout=FIRST_REPLY_SECONDS)

        replies = {}
        for agent, future in owed.items():
            if not future.done():
                log.warning("site %r (agent %d) missed the deadline", links[agent].name, agent)
                continue
            reply = future.result()
            if reply is not None:
                replies[agent] = reply
                self._newcomers.discard(agent)
        return replies


def _warn_of_small_sums(settings: Settings) -> None:
    """Warn if a secure sum may be over fewer sites than a site accepts by default."""
    fewest = min(settings.min_agents or settings.agents, cohort_size(settings))
    may_be_secure = settings.secure is not False and not settings.robust
    if may_be_secure and fewest < MIN_SITES:
        log.warning("in this run %s", how_to_consent(fewest))


def _run_id(path: Path, had_sites: bool) -> str:
    """Return the id that a run with sites has stored at `path`, or else a new one."""
    if not had_sites:
        return secrets.token_hex(_RUN_ID_BYTES)
    if path.exists():
        return path.read_text().strip()
    return LATE_ID + secrets.token_hex(_RUN_ID_BYTES)


def _read_roster(path: Path) -> list[str]:
    if not path.exists():
        return []
    try:
        return [str(name) for name in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a list of sites") from error
