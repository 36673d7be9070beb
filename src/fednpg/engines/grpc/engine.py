"""The server's engine for sites: places, the minimum, and deadlines."""

import asyncio
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Coroutine, Mapping
from pathlib import Path
from threading import Thread
from typing import TypeVar

from fednpg.arrays import Saved
from fednpg.combinations import cohort_size, lockstep, quorum
from fednpg.config import MIN_SITES, Settings, validated
from fednpg.engines.base import LATE_ID, RUN_ID, Engine
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import breach, consent, smallest_sum
from fednpg.engines.grpc.credentials import Credentials
from fednpg.engines.grpc.hub import Hub, Link
from fednpg.engines.grpc.signed_keys import Certified
from fednpg.envs.checking import EnvCheck
from fednpg.errors import InputError
from fednpg.federation.cohort import Status
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces
from fednpg.storage.files import write_atomically

Result = TypeVar("Result")

GATHER_SECONDS = 5.0  # how long the start waits for the rest, once the minimum has joined
FIRST_REPLY_SECONDS = 30.0  # added to a deadline while a new site compiles
POLL_SECONDS = 0.005
MAX_REFUSALS = 3  # iterations in a row in which a site sends a bad message

log = logging.getLogger(__name__)


class SitesEngine(Engine):
    members, remote = "sites", True

    def __init__(
        self, settings: Settings, address: str, certs: Path, roster: Path, resumed: bool = True
    ) -> None:
        """`roster` is the file that lists the sites' names, in the order of their agents."""
        self._settings, self._address, self._roster_file = settings, address, roster
        self._credentials = Credentials.read(certs)
        self._hub = Hub(self._credentials, settings.agents)
        self.names = self._roster = _read_roster(roster)[: settings.agents] if resumed else []
        # A new run starts with all its sites.
        self.minimum = quorum(settings, self._majority([]) if self._roster else settings.agents)
        self._id = LATE_ID * bool(self._roster) + secrets.token_hex(16)
        if self._roster and roster.with_name(RUN_ID).exists():
            self._id = roster.with_name(RUN_ID).read_text().strip()
        self._plan: wire.Welcome  # what every site is told, but for its place
        self._reply_limit = 0  # these two are set at the start
        self._asked: dict[int, Link] = {}  # the links of this iteration
        self._starting: set[int] = set()  # the agents with no reply since they were welcomed
        self._exchanged = False  # since `available` was last called
        self._has_demos = False  # whether any site that the start waited for has logs
        self._refused: set[int] = set()
        self._refusals: Counter[int] = Counter()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def open(self, expected: Spaces | None) -> list[EnvCheck]:
        return self._run(self._gather(expected))

    def open_demos(self, spaces: Spaces) -> bool:
        return self._has_demos

    def with_demos(self) -> dict[int, int]:
        hellos = {agent: self._asked[agent].hello for agent in self.available()}
        return {agent: it.min_sites for agent, it in hellos.items() if it.demos}

    def start(self, spec: Spec, saved: Saved) -> None:
        if why := lockstep(spec.learning):
            log.warning("each iteration waits for every site's whole batch, since %s", why)
        plan = {"run": self._id, "agent": 0, "size": spec.network.size, "least": 1}
        self._plan = validated(wire.Welcome, plan | {"learning": spec.learning})
        self._reply_limit = wire.largest_reply(spec)

    def available(self) -> list[int]:
        if self._exchanged:
            self._refusals = Counter({agent: self._refusals[agent] for agent in self._refused})
            self._refused, self._exchanged = set(), False
        self._asked = self._run(self._ready())
        return sorted(self._asked)

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        self._exchanged = True
        return self._run(self._exchange(requests))

    def statuses(self) -> Mapping[int, Status]:
        own_pace = self._plan.learning.own_pace
        paced = {agent: it for agent, it in self._asked.items() if own_pace and not it.hello.seeded}

        async def soon() -> dict[int, Status]:
            await asyncio.sleep(POLL_SECONDS)
            return {agent: link.status for agent, link in paced.items()}

        return self._run(soon()) if paced else {}

    def post(self, requests: Mapping[int, bytes]) -> None:
        for agent, request in requests.items():
            self._loop.call_soon_threadsafe(self._asked[agent].post, request)

    def refuse(self, agent: int, reason: str) -> None:
        link = self._asked[agent]
        log.warning(
            "site %r (agent %d) is left out of this iteration: %s", link.name, agent, reason
        )
        self._refused.add(agent)
        self._refusals[agent] += 1
        if self._refusals[agent] >= MAX_REFUSALS:
            self.expel(agent, f"it keeps sending bad messages: {reason}")

    def expel(self, agent: int, reason: str) -> None:
        self._loop.call_soon_threadsafe(self._asked[agent].end, reason)

    def why_silent(self, agent: int) -> str:
        link = self._asked[agent]
        return f"site {link.name!r} left" if link.ended.done() else super().why_silent(agent)

    def vouch(self, agent: int, signed_key: bytes) -> None:
        reader = Certified(self._credentials, self._hub.revocations, self._plan.digest())
        reader.check(signed_key, self._asked[agent].name)

    def save(self, iteration: int) -> Saved:
        return {}  # an agent's state stays at its site

    def close(self, finished: bool) -> None:
        self._run(self._hub.stop(finished))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run(self, work: Coroutine[object, object, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    async def _gather(self, expected: Spaces | None) -> list[EnvCheck]:
        hub, agents = self._hub, self._settings.agents
        if expected is not None:
            hub.fix_spaces(expected)
        await hub.listen(self._address)
        log.info("listening on %s; waiting for %d of %d sites", self._address, self.minimum, agents)
        fewest = min(self._settings.min_agents or agents, cohort_size(self._settings))
        if fewest < MIN_SITES and self._settings.secure is not False and not self._settings.robust:
            log.warning("in this run %s", consent(fewest))
        short = time.monotonic()
        while len(group := hub.largest_group()) < agents:
            if len(group) < self.minimum:
                short = time.monotonic()
            elif time.monotonic() - short > GATHER_SECONDS:
                break
            await asyncio.sleep(0.02)
        hub.fix_spaces(group[0].spaces)
        self._has_demos = any(link.hello.demos for link in group)
        return [EnvCheck(link.spaces, link.hello.discount) for link in group]

    async def _ready(self) -> dict[int, Link]:
        self._hub.check_certificates()
        links = [link for link in self._hub.links.values() if not link.ended.done()]
        self.min_sites = max((2, *(smallest_sum(it.hello, self._plan.learning) for it in links)))
        self.minimum = quorum(self._settings, self._majority(links))
        self._welcome(links)
        return {link.agent: link for link in links if link.agent is not None and not link.busy}

    def _majority(self, links: list[Link]) -> int:
        """But never fewer than a site that is here insists on."""
        agents = self._settings.agents
        wanted = (smallest_sum(it.hello, self._plan.learning) for it in links)
        return min(agents, max((agents // 2 + 1, *wanted)))

    def _welcome(self, links: list[Link]) -> None:
        """A known name gets its old place. A new one gets a free place, or an absent site's."""
        new = sorted((link for link in links if link.agent is None), key=lambda link: link.name)
        if not new:
            return
        places = {name: agent for agent, name in enumerate(self._roster)}
        present = {link.name for link in links}
        absent = [agent for name, agent in places.items() if name not in present]
        for link in new:
            if link.name in places:
                link.agent = places[link.name]
            elif len(self._roster) < self._settings.agents:
                link.agent = len(self._roster)
                self._roster.append(link.name)
            else:
                link.agent = absent.pop()
                self._roster[link.agent] = link.name
            link.assembler.limit = self._reply_limit
            self._starting.add(link.agent)
            least = min(self.minimum, cohort_size(self._settings))
            welcome = self._plan.model_copy(update={"agent": link.agent, "least": least})
            if why := breach(link.hello, welcome):
                log.warning("site %r will leave: %s", link.name, why)
            link.send(welcome.pack())
        write_atomically(self._roster_file.with_name(RUN_ID), f"{self._id}\n".encode())
        write_atomically(self._roster_file, json.dumps(self._roster, indent=2).encode() + b"\n")

    async def _exchange(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        links = {agent: self._asked[agent] for agent in requests}
        owed = {
            agent: link.ask(requests[agent])
            for agent, link in links.items()
            if not link.ended.done()
        }
        if owed:
            await asyncio.wait(owed.values(), timeout=self._settings.timeout)
        if new := [reply for agent, reply in owed.items() if agent in self._starting]:
            await asyncio.wait(new, timeout=FIRST_REPLY_SECONDS)
        replies = {}
        for agent, reply in owed.items():
            if not reply.done():
                log.warning("site %r (agent %d) missed the deadline", links[agent].name, agent)
            elif (message := reply.result()) is not None:
                replies[agent] = message
                self._starting.discard(agent)
        return replies


def _read_roster(path: Path) -> list[str]:
    try:
        return [str(name) for name in json.loads(path.read_bytes())] if path.exists() else []
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a list of sites") from error
