"""One iteration under `--epsilon`. Of each batch an agent sends one noised sum, and nothing else.

The stages of aggregation clip each episode's term, and add the noise.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from fednpg.aggregation import noise
from fednpg.aggregation.base import Exchange
from fednpg.aggregation.layout import NOTHING, Nothing
from fednpg.algorithms.base import Shared, SharedState
from fednpg.algorithms.private_lean import Carried, PrivateLean
from fednpg.config import Settings
from fednpg.federation import step_size
from fednpg.federation.channel import AgentChannel, Conversation, OutOfTurn, ServerChannel, expected
from fednpg.federation.messages import Probe
from fednpg.federation.round import ROUND, Decision, Round
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import Logged
from fednpg.federation.step_size import Effects, Step, multiples
from fednpg.learning import moments

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent


def private_agent_round(
    agent: "Agent", shared: SharedState, server: AgentChannel
) -> Conversation[None]:
    method = agent.spec.method
    assert isinstance(method, PrivateLean)
    wanted = agent.spec.learning.episodes or 0
    send, known = server.aggregation.send, cast(Shared[Carried], shared)

    # 1. Sample episodes, one at a time, and send a term for each.
    rows = method.terms(known, agent.episodes(shared, wanted))
    request = yield send(rows, method.uplink(shared.iteration), server.at)

    # 2. Take the broadcast, and measure nothing.
    expected(Probe, request)
    yield send(Nothing(), NOTHING, server.at)
    raise OutOfTurn


def private_server_round(
    settings: Settings,
    spec: Spec,
    shared: SharedState,
    state: object,
    past: moments.Moments,
    agents: ServerChannel,
) -> Decision:
    method = spec.method
    assert isinstance(method, PrivateLean)
    cohort = agents.cohort
    known, layout = cast(Shared[Carried], shared), method.uplink(shared.iteration)

    # 1. Read the noised total.
    total = cohort.total(agents.first, layout, Exchange(shared.iteration, 0), lambda *_: None).sum
    members = cohort.members
    reading = method.read(known, *noise.mean_of(total, spec.learning, len(members)))

    # 2. Broadcast what it shows.
    broadcast = spec.states.broadcast(shared, reading.broadcast)
    at, request = cohort.next, Probe(b"", 0.0, broadcast)
    cohort.total(cohort.deliver(dict.fromkeys(members, request)), NOTHING, at, lambda *_: None)

    # 3. Size the step, on states from a model. Nothing shows its gain, so it is taken to have some.
    def probe(size: float, aim: float) -> Effects:
        stepped, rungs = spec.states.received(shared, broadcast).stepped, multiples(bool(aim))
        return Effects.of(rungs, np.array([method.kl(known, stepped(size * it)) for it in rungs]))

    step = Step(float(reading.prunes), skipped=reading.skipped)
    if not reading.skipped:
        assert settings.delta is not None
        wary = settings.model_copy(update={"delta": settings.delta * reading.signal})
        step = step_size.choose(wary, reading.step_number, reading.curvature, probe)

    count = len(members) * (settings.episodes or 0)
    samples, logged = round(count * reading.mean_length), reading.mean_return is not None
    return Decision(
        Logged(members, samples, count * logged, reading.mean_return),
        replace(step, gain=0.0, metrics=reading.metrics),
        broadcast,
        moments.encode(*reading.normaliser, shared.normaliser) if reading.normaliser else b"",
        state,
        past._replace(samples=past.samples + samples),
    )


def round_of(spec: Spec) -> Round:
    """Give the two sides of an iteration: the private pair under `--epsilon`, or else the usual."""
    if isinstance(spec.method, PrivateLean):
        return Round(private_agent_round, private_server_round)
    return ROUND
