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
from fednpg.federation.local_steps import take_local_steps
from fednpg.federation.messages import Contribute, Multiply, Probe, Question
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import BatchStatistics
from fednpg.federation.step_size import Effects, Step
from fednpg.learning.moments import Moments

if TYPE_CHECKING:  # The agent loads JAX and Numba, which a server does without.
    from fednpg.federation.agent import Agent


def agent_round(agent: "Agent", shared: SharedState, server: AgentChannel) -> Conversation[None]:
    """Take an agent's part in an iteration: yield each reply, and be sent the next request."""
    spec = agent.spec
    algorithm = spec.algorithm

    # 1. Sample a batch under the shared policy, and find how it compares with the others'.
    # Under `--local-steps`, that policy is the agent's own after its earlier steps.
    acting = take_local_steps(agent, shared)
    batch = agent.sample(acting)
    normalised = batch.normalised(
        spec.network.features, shared.normaliser, shared.action_normaliser
    )
    targets = agent.targets(shared, normalised)
    server.fit_critic(targets, steps=1)  # The fit's first step needs no rewards.
    counts = yield from statistics.agent_counts(agent, shared, batch, server)

    # 2. Estimate its advantages, and normalise them by the whole federation's.
    estimate = agent.estimate(shared, normalised, targets)
    server.fit_critic(targets)
    request = yield from statistics.agent_report(agent, shared, batch, estimate, counts, server)
    problem = agent.surrogate(acting, estimate, expected(Contribute, request), server.weight)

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
    sent = Sent(term=term, answer=answer, share=problem.share if server.linear else 0.0)
    agent.keep(algorithm=algorithm.settle(state, sent, broadcast.message))

    # 5. Under `--personal`, add the direction of the agent's code, and fit its critic's code.
    direction = broadcast.direction
    code = agent.code
    if code:
        code_direction = agent.personalise(problem, direction, request.size)
        direction = direction + code_direction
        agent.fit_code(shared, targets, server.fit_messages)
    else:
        agent.watch_for_pull(problem, request.size * direction, question)

    # 6. Size the step: measure the sizes that the server tries. The last one moves the code.
    while isinstance(request, Probe):
        effects = agent.measure(problem, direction, request)
        if code and not request.aim:
            agent.move_code(code.policy + np.float32(request.size) * code_direction)
        layout = Effects.layout(ladder=bool(request.aim))
        request = yield from server.sum(trees.scaled(effects, server.weight), layout)

    # 7. The step itself comes as an update, with the next iteration's first request.
    yield from server.finish_critic()


@dataclass(frozen=True)
class Decision:
    """What the server makes of an iteration. The shared state moves only if it is adopted.

    Attributes:
        statistics: What the metrics say of the batches.
        step: The step to take.
        broadcast: The algorithm's encoded broadcast, or empty if there is none.
        normaliser: The normaliser's encoded move, or empty if it stays.
        algorithm: The next state of the algorithm's server half.
        moments: The moments of all observations so far.
    """

    statistics: BatchStatistics
    step: Step
    broadcast: bytes
    normaliser: bytes
    algorithm: object
    moments: Moments


def server_round(
    settings: Settings,
    spec: Spec,
    shared: SharedState,
    state: object,
    moments: Moments,
    agents: ServerChannel,
) -> Decision:
    """Take the server's part in an iteration, once the agents have sampled.

    `state` is that of the algorithm's server half, and `moments` are of all past batches.
    """
    algorithm = spec.algorithm

    # 1. The agents have sampled. Count their steps.
    agents.fit_critic(steps=1)
    request, counts, samples = statistics.server_counts(spec, agents)

    # 2. They estimate their advantages. Pool those, the returns and the moments.
    agents.fit_critic()
    report = statistics.server_report(spec, shared, request, counts, samples, agents)
    moments, normaliser = report.update_moments(moments, shared)

    # 3. Solve for the direction.
    def ask(vector: Array, fisher: bool = False) -> Pooled[Array]:
        question = agents.question(vector, Multiply if fisher else Question)
        return agents.mean(question, spec.vector)

    normalisation = report.normalisation
    contribute = Contribute(critic=b"", centre=normalisation.centre, scale=normalisation.scale)
    terms = agents.mean(contribute, algorithm.uplink(shared.iteration))
    next_state, proposal = algorithm.combine(state, shared, terms, ask)
    broadcast = spec.states.broadcast(shared, proposal.broadcast)
    if not broadcast:
        return Decision(
            statistics=report.statistics,
            step=Step(skipped="the direction is too large or not finite"),
            broadcast=b"",
            normaliser=normaliser,
            algorithm=state,
            moments=moments,
        )

    # 4 to 6. Size the step. The direction travels with the first sizes that are tried.
    unsent = broadcast

    def probe(size: float, aim: float) -> Effects:
        nonlocal unsent
        request = Probe(critic=b"", size=size, broadcast=unsent, aim=float(np.float32(aim)))
        unsent = b""
        return agents.mean(request, Effects.layout(ladder=bool(request.aim)), Effects.check).mean

    step = step_size.choose(
        settings, shared.iteration, proposal.curvature, probe, report.policy_share
    )
    if settings.personal:  # Each code takes the same step as θ, so its agent needs the size now.
        probe(step.size, aim=0.0)
    if proposal.curvature and step.size:
        true_curvature = 2 * step.kl / step.size**2
        next_state = algorithm.measured(next_state, true_curvature / proposal.curvature)

    # 7. The caller applies the update, as each agent will.
    agents.finish_critic()
    return Decision(
        statistics=report.statistics,
        step=replace(step, metrics=proposal.metrics),
        broadcast=broadcast,
        normaliser=normaliser,
        algorithm=next_state,
        moments=moments,
    )


class Round(NamedTuple):
    """The two sides of an iteration."""

    agent: "Callable[[Agent, SharedState, AgentChannel], Conversation[None]]"
    server: Callable[[Settings, Spec, SharedState, object, Moments, ServerChannel], Decision]


ROUND = Round(agent=agent_round, server=server_round)
