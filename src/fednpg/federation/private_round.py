"""One iteration under `--epsilon`. Of each batch an agent sends one noised sum, and nothing else.

The stages of aggregation clip each episode's term, and add the noise. A reply has no weight and no
term of a critic, so both sides go past their channel's methods, straight to those stages.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from fednpg.aggregation import noise
from fednpg.aggregation.base import Exchange
from fednpg.aggregation.layout import NOTHING, Nothing
from fednpg.algorithms.base import Shared, SharedState
from fednpg.algorithms.private_lean import Carried, PrivateLean, Reading
from fednpg.config import Settings
from fednpg.federation import step_size
from fednpg.federation.channel import AgentChannel, Conversation, OutOfTurn, ServerChannel, expected
from fednpg.federation.messages import Probe
from fednpg.federation.round import ROUND, Decision, Round
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import BatchStatistics
from fednpg.federation.step_size import Effects, Step, multiples
from fednpg.learning import moments

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent


def private_agent_round(
    agent: "Agent", shared: SharedState, server: AgentChannel
) -> Conversation[None]:
    """Take an agent's part in a private iteration."""
    method = agent.spec.method
    assert isinstance(method, PrivateLean)

    # 1. Sample episodes, one at a time, and hand the stages a term for each.
    episodes = agent.episodes(shared, agent.spec.learning.episodes or 0)
    terms = method.terms(cast(Shared[Carried], shared), episodes)
    request = yield server.aggregation.send(terms, method.uplink(shared.iteration), server.at)

    # 2. Take the broadcast, and measure nothing. No further request about this batch is served.
    expected(Probe, request)
    yield server.aggregation.send(Nothing(), NOTHING, server.at)
    raise OutOfTurn


def private_server_round(
    settings: Settings,
    spec: Spec,
    shared: SharedState,
    state: object,
    past: moments.Moments,
    agents: ServerChannel,
) -> Decision:
    """Take the server's part in a private iteration. The arguments are as for `server_round`."""
    method = spec.method
    assert isinstance(method, PrivateLean)
    private_state = cast(Shared[Carried], shared)
    cohort = agents.cohort

    # 1. Read the noised total.
    at = Exchange(shared.iteration, number=0)
    total = cohort.total(agents.first_replies, method.uplink(shared.iteration), at, _accept).sum
    members = cohort.members
    mean, deviation = noise.mean_of(total, spec.learning, len(members))
    reading = method.read(private_state, mean, deviation)

    # 2. Broadcast what it shows.
    broadcast = spec.states.broadcast(shared, reading.broadcast)
    at = cohort.next
    replies = cohort.deliver_to_all(Probe(critic=b"", size=0.0, broadcast=broadcast))
    cohort.total(replies, NOTHING, at, _accept)

    # 3. Size the step, on states from a model. Nothing shows its gain, so it is taken to have some.
    def probe(size: float, aim: float) -> Effects:
        received = spec.states.received(shared, broadcast)
        factors = multiples(ladder=bool(aim))
        kls = [method.kl(private_state, received.stepped(size * factor)) for factor in factors]
        return Effects.of(gains=factors, kls=np.array(kls))

    if reading.skipped:
        step = Step(size=1.0 if reading.prunes else 0.0, skipped=reading.skipped)
    else:
        step = step_size.choose(
            settings, reading.step_number, reading.curvature, probe, reading.signal
        )

    normaliser = b""
    if reading.normaliser:
        next_mean, next_scale = reading.normaliser
        normaliser = moments.encode(next_mean, next_scale, shared.normaliser)
    statistics = _estimated_statistics(reading, members, settings.episodes or 0)
    return Decision(
        statistics=statistics,
        step=replace(step, gain=0.0, metrics=reading.metrics),
        broadcast=broadcast,
        normaliser=normaliser,
        algorithm=state,
        moments=past._replace(samples=past.samples + statistics.samples),
    )


def _accept(agents: Sequence[int], term: object) -> None:
    """Pass any term, since noise can give it any value."""


def _estimated_statistics(
    reading: Reading, members: list[int], episodes_each: int
) -> BatchStatistics:
    """Give what the metrics say of the batches, from the noised total alone."""
    episodes = len(members) * episodes_each
    return BatchStatistics(
        participants=members,
        samples=round(episodes * reading.mean_length),
        episodes=0 if reading.mean_return is None else episodes,
        mean_return=reading.mean_return,
    )


def round_of(spec: Spec) -> Round:
    """Give the two sides of an iteration: the private pair under `--epsilon`, or else the usual."""
    if isinstance(spec.method, PrivateLean):
        return Round(agent=private_agent_round, server=private_server_round)
    return ROUND
