"""Behaviour cloning, before iteration 1: once for an agent that has logs, and once for the server.

The natural gradient with every advantage at 1 is a Gauss-Newton step on the logs' likelihood. The
server solves for it by conjugate gradients on pooled products (Martens, 2010), since a mean of
local solutions fails where each agent has logged other states.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout, Slot
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array
from fednpg.collectors.logs import Logs
from fednpg.collectors.steps import Batch
from fednpg.config import MAX_STEPS, Settings
from fednpg.federation.channel import AgentChannel, Conversation, ServerChannel, expected
from fednpg.federation.messages import Question, Totals
from fednpg.federation.spec import Spec
from fednpg.learning import conjugate_gradients, moments
from fednpg.learning.moments import Increments, Moments
from fednpg.models.mlp import MLP

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent

STEPS, CG_STEPS = 30, 12
# A clone that sees its history from the start learns to copy its last action, which in smooth logs
# is nearly right, and then fails on its own (Wen et al., 2020). So the first STEPS steps see only
# the present observation, and these further ones fit what that leaves unexplained.
HISTORY_STEPS = 15
# Each size of a step that is tried, and its factor on the damping, as in Levenberg-Marquardt.
SIZES = {0.0: 4.0, 0.25: 2.0, 0.5: 1.0, 1.0: 0.3}
LEAST_STD = 0.05  # of a draw; at twice this, the clone of a poor gait already falls early
SMOOTHING = 0.05  # the share of logged options that a random legal one replaces
# The logs' moments count as so many iterations', since a move of the normaliser changes the clone.
NORMALISER_ITERATIONS = 50
CRITIC_ITERATIONS, RAMP_ITERATIONS = 4, 10

log = logging.getLogger(__name__)


def agent_clone(
    agent: "Agent", logs: Logs, random: np.random.Generator, server: AgentChannel
) -> Conversation[None]:
    from fednpg.learning.surrogate import Surrogate  # it loads JAX

    spec, network, first = agent.spec, agent.spec.network, agent.spec.states.initial.normaliser
    steps, vector = spec.learning.steps_of(agent.index), exact(network.size, unlike=False)

    def drawn() -> tuple[Array, Array, Array]:
        chosen = random.integers(len(logs.choices), size=steps)
        rows = network.features.packed(logs.seen(chosen, spec.spaces, network.history))
        return rows, logs.choices[chosen], logs.legal[chosen]

    def likelihood(parameters: Array, step: int) -> Surrogate:
        (rows, choices, legal), noise = drawn(), network.noise(parameters, steps, random)
        if legal.size:
            network.forbid(noise, legal)
        swapped = random.random(choices.shape) < SMOOTHING
        swapped[:, : network.draws] = False
        choices = np.where(swapped, network.mode(noise), choices).astype("f")
        ones = np.ones(steps, "f")
        inputs = network.features.normalised(rows, shared.normaliser)
        if network.history.length and step < STEPS:
            inputs[:, network.history.features :] = 0
        batch = Batch(
            observations=inputs, choices=choices, rewards=ones, legal=legal, ends=ones > 0
        )
        return Surrogate(network, parameters, batch, ones, random, std_rate=0.0)

    # 1. Find its weight: that of a batch, or of shorter logs, and never most of a secure sum.
    seen = np.vstack([network.features.measured(drawn()[0], at) for at in range(8)])
    if not logs.live:
        agent.logged = seen[:, : spec.spaces.features].copy()
    seen *= spec.learning.normalise  # or else the server is to learn nothing of them
    server.weight = min(len(logs.choices), steps) if server.linear else steps
    magnitudes = moments.magnitudes(seen, first)
    all_magnitudes, weights = yield from server.all_reduce(magnitudes, exact(len(magnitudes)))
    if server.aggregation.hides and weights > server.weight:
        server.weight = min(server.weight, weights - server.weight)

    # 2. Pool the observations' moments, for the normaliser.
    own = Increments.none(len(first.mean)).extended(seen, first)
    own = own.without(moments.outlying(magnitudes, all_magnitudes, first))
    own = trees.scaled(own, server.weight / len(seen))
    shared = _first_state(spec, (yield from server.all_reduce(own, Increments.layout(1, first)))[0])

    # 3. Fit the policy. A step's sizes are tried on another minibatch than gave its direction.
    parameters = shared.parameters
    for step in range(_steps(spec)):
        problem = likelihood(parameters, step)
        other = likelihood(parameters, step)
        request, _ = yield from server.mean(problem.gradient, vector)
        while isinstance(request, Question):
            question = spec.codec.decode(request.payload, vector, ())
            request, _ = yield from server.mean(problem.fisher(question), vector)
        direction = spec.codec.decode(expected(Totals, request).payload, vector, ())
        tried = [parameters + size * direction for size in SIZES]
        gains = np.fmax([other.log_ratios(it).mean() for it in tried], -1e6) * server.weight
        parameters = tried[(yield from server.all_reduce(gains, exact(len(SIZES))))[0].argmax()]

    # 4. Say how far the logged draws lie from the fit's.
    outputs = network.outputs(parameters, other.inputs)[:, : network.draws]
    misses = np.mean((other.choices[:, : network.draws] - outputs) ** 2, axis=0)
    agent.cloned = True
    yield from server.mean(misses, exact(network.draws))


def server_clone(
    spec: Spec, agents: ServerChannel, log_std: float | None
) -> tuple[SharedState, Moments]:
    """The shared state that the run starts from, and the moments behind its normaliser.

    `log_std` is the user's own floor, in place of ours.
    """
    network, vector = spec.network, exact(spec.network.size, unlike=False)

    def product(question: Array) -> Array:
        return agents.mean(Question(b"", spec.codec.encode(question, vector, ())), vector).mean

    # 1 and 2. The weights, and the normaliser.
    magnitudes = exact(3 * network.features.width)
    request, _ = agents.totals(agents.sum(None, magnitudes).sum, magnitudes)
    increments = Increments.layout(1, spec.states.initial.normaliser)
    pooled = agents.sum(request, increments, lambda who, it: it.check(len(who) * MAX_STEPS))
    request, total = agents.totals(pooled.sum, increments)
    shared = _first_state(spec, total)

    # 3. The policy.
    parameters, damping = shared.parameters, 0.1
    for _ in range(_steps(spec)):
        gradient = agents.mean(request, vector).mean
        direction = conjugate_gradients.solve(product, gradient, damping, CG_STEPS).astype("f")
        request = replace(request, payload=spec.codec.encode(direction, vector, ()))
        request, gains = agents.totals(agents.sum(request, sizes := exact(len(SIZES))).sum, sizes)
        size = list(SIZES)[gains.argmax()]
        parameters, damping = parameters + size * direction, max(damping * SIZES[size], 1e-5)

    # 4. Its exploration: what the fit leaves unexplained, or else the floor.
    variances = agents.mean(request, exact(network.draws)).mean
    worst = np.sqrt(variances.max(initial=0))
    left = f": a deviation of up to {worst:.2g} is unexplained, where the actions' bounds are ±1"
    log.info("the clone is fitted%s", left * bool(network.draws))
    floor = LEAST_STD if log_std is None else np.exp(log_std)
    network.log_std(parameters)[:] = np.log(np.maximum(variances, floor**2)) / 2
    samples = NORMALISER_ITERATIONS * sum(map(spec.learning.steps_of, range(spec.learning.agents)))
    return replace(shared, parameters=parameters), Moments.behind(shared.normaliser, samples)


def paced(settings: Settings, shared: SharedState) -> Settings:
    """η rises from zero, since a step on an unfitted critic's advantages would undo the clone."""
    pace = min(max((shared.iteration - CRITIC_ITERATIONS) / RAMP_ITERATIONS, 0.0), 1.0)
    return settings.model_copy(update={"eta": pace * settings.eta})


def exact(length: int, unlike: bool = True) -> Layout[Array]:
    """Whatever `bits` says, for conjugate gradients do not bear quantisation."""
    return Layout(np.asarray, (Slot(length, 32, unlike=unlike),))


def _steps(spec: Spec) -> int:
    return STEPS + HISTORY_STEPS if spec.network.history.length else STEPS


def _first_state(spec: Spec, total: Increments) -> SharedState:
    shared, network = spec.states.initial, spec.network
    normaliser, parameters = shared.normaliser, shared.parameters.copy()
    network.log_std(parameters)[:] = 0  # so that the fit of the draws is one by least squares
    if spec.learning.normalise:
        seen = Moments.behind(normaliser, 0.0).extended(total, 1, normaliser)
        normaliser = normaliser.moved_to(seen.mean, seen.spread)
        if isinstance(network.model, MLP):
            # Nothing fits the weights of a feature that is constant in the logs, and it may vary.
            network.model.matrices(parameters)[0][:-1][seen.spread == 0] = 0
    if network.history.length and isinstance(network.model, MLP):
        network.model.matrices(parameters)[0][network.history.features : -1] = 0
    return replace(shared, parameters=parameters, normaliser=normaliser)
