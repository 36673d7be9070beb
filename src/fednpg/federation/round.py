"""One iteration, top to bottom: once for an agent, and once for the server.

All that an agent sends is a term of a sum. So each `yield from server...` in the agent's function
meets one call of `agents...` in the server's, and both read much as a single learner's would.
The shared critic's fit runs beside them, in the same exchanges.

Under `--epsilon` an iteration is the shorter pair in `private_round.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg import trees
from fednpg.algorithms.base import Pooled, Sent, SharedState
from fednpg.arrays import Array
from fednpg.config import Settings
from fednpg.federation import statistics, step_size
from fednpg.federation.channel import AgentChannel, Conversation, ServerChannel, expected
from fednpg.federation.messages import Contribute, Multiply, Probe, Question
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import Logged
from fednpg.federation.step_size import Effects, Step
from fednpg.learning.moments import Moments

if TYPE_CHECKING:  # it loads JAX and Numba, which a server does without
    from fednpg.federation.agent import Agent


def agent_round(agent: "Agent", shared: SharedState, server: AgentChannel) -> Conversation[None]:
    spec, algorithm = agent.spec, agent.spec.algorithm

    # 1. Sample a batch under the shared policy, and find how it compares with the others'.
    batch = agent.sample(shared)
    normalised = batch.normalised(spec.network.features, shared.normaliser)
    server.fit_critic(targets := agent.targets(shared, normalised), steps=1)
    census = yield from statistics.agent_census(agent, shared, batch, server)

    # 2. Estimate its advantages, and normalise them by the whole federation's.
    estimate = agent.estimate(shared, normalised, targets)
    server.fit_critic(targets)
    request = yield from statistics.agent_report(agent, shared, estimate, census, server)
    problem = agent.surrogate(shared, estimate, expected(Contribute, request), server.weight)

    # 3. Solve for the direction, with the server: send a term, and answer any questions.
    state, term = algorithm.contribute(agent.state.algorithm, shared, problem, agent.index)
    request, term = yield from server.mean(term, algorithm.uplink(shared.iteration))
    question = answer = None
    while isinstance(request, Question):
        vector = server.question(request)
        if isinstance(request, Multiply):
            request, _ = yield from server.mean(problem.fisher(vector), spec.vector)
        else:
            question = vector
            answer = algorithm.answer(state, shared, problem, question)
            request, answer = yield from server.mean(answer, spec.vector)

    # 4. Update the algorithm's state, such as ADMM's dual, now that the direction is known.
    request = expected(Probe, request)
    broadcast = spec.states.received(shared, request.broadcast)
    sent = Sent(term, answer, problem.share if server.linear else 0.0)
    agent.keep(algorithm=algorithm.settle(state, sent, broadcast.message))

    # 5. With a code, find that part of the direction too, and fit the code of the critic.
    direction = broadcast.direction
    start = agent.code
    if start:
        own = agent.personalise(problem, direction, request.size)
        direction = direction + own
        if targets:
            agent.fit_code(shared, targets, server.heard)
    else:
        agent.watch_for_pull(problem, request.size * direction, question)

    # 6. Size the step: measure the sizes that the server tries. The last moves the code.
    while isinstance(request, Probe):
        effects = agent.measure(problem, direction, request)
        if start and not request.aim:
            agent.move_code(start.policy + np.float32(request.size) * own)
        layout = Effects.layout(bool(request.aim))
        request = yield from server.sum(trees.scaled(effects, server.weight), layout)

    # 7. The step itself comes as an update, with the next iteration's first request.
    yield from server.finish_critic()


@dataclass(frozen=True)
class Decision:
    """What the server makes of an iteration. The shared state moves only if it is adopted."""

    logged: Logged
    step: Step
    broadcast: bytes  # empty if there is none
    normaliser: bytes  # empty if it does not move
    algorithm: object  # the server half's next state
    moments: Moments


def server_round(
    settings: Settings,
    spec: Spec,
    shared: SharedState,
    state: object,
    moments: Moments,
    agents: ServerChannel,
) -> Decision:
    """`state` is that of the algorithm's server half, and `moments` are of all past batches."""
    algorithm = spec.algorithm

    # 1. The agents have sampled. Count their steps.
    agents.fit_critic(steps=1)
    request, census, samples = statistics.server_census(spec, agents)

    # 2. They estimate their advantages. Pool those, the returns and the moments.
    agents.fit_critic()
    report = statistics.server_report(spec, shared, request, census, samples, agents)
    moments, normaliser = report.moved(moments, shared)

    # 3. Solve for the direction.
    def ask(vector: Array, fisher: bool = False) -> Pooled[Array]:
        return agents.mean(agents.question(vector, Multiply if fisher else Question), spec.vector)

    terms = agents.mean(Contribute(b"", *report.normalisation), algorithm.uplink(shared.iteration))
    after, proposal = algorithm.combine(state, shared, terms, ask)
    if not (broadcast := spec.states.broadcast(shared, proposal.broadcast)):
        step = Step(skipped="the direction is too large or not finite")
        return Decision(report.logged, step, b"", normaliser, state, moments)

    # 4 to 6. Size the step. The direction travels with the first sizes that are tried.
    unsent = [broadcast]

    def probe(size: float, aim: float) -> Effects:
        request = Probe(b"", size, unsent.pop() if unsent else b"", float(np.float32(aim)))
        return agents.mean(request, Effects.layout(bool(request.aim)), Effects.check).mean

    step = step_size.choose(settings, shared.iteration, proposal.curvature, probe, census.solved)
    if settings.personal:  # each code takes the same step as θ, so its agent must hear the size
        probe(step.size, 0.0)
    if proposal.curvature and step.size:
        after = algorithm.measured(after, 2 * step.kl / step.size**2 / proposal.curvature)

    # 7. The caller applies the update, as each agent will.
    agents.finish_critic()
    step = replace(step, metrics=proposal.metrics)
    return Decision(report.logged, step, broadcast, normaliser, after, moments)


class Round(NamedTuple):
    """The two sides of an iteration."""

    agent: "Callable[[Agent, SharedState, AgentChannel], Conversation[None]]"
    server: Callable[[Settings, Spec, SharedState, object, Moments, ServerChannel], Decision]


ROUND = Round(agent_round, server_round)
