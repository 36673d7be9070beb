"""Behaviour cloning, before iteration 1: once for an agent that has logs, and once for the server.

The natural gradient with every advantage at 1 is a Gauss-Newton step on the logs' likelihood. The
server solves for it by conjugate gradients on pooled Fisher products (Martens, 2010), since a mean
of local solutions fails where each agent has logged other states.

As in `round.py`, each `yield from server...` on the agent's side meets one call of `agents...` on
the server's. A draw is a continuous action before it is mapped to the environment's bounds.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import NUMBER, Layout, Slot
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array
from fednpg.collectors.log_comparison import REPLAY_LIVE_STEPS, LogComparison
from fednpg.collectors.logs import Logs
from fednpg.collectors.steps import Batch
from fednpg.combinations import smallest_cohort
from fednpg.config import MAX_STEPS, Settings
from fednpg.federation.channel import AgentChannel, Conversation, ServerChannel, expected
from fednpg.federation.messages import Question, Totals
from fednpg.federation.spec import Spec
from fednpg.learning import conjugate_gradients, moments
from fednpg.learning.fitting import FederatedCritic
from fednpg.learning.moments import Increments, Moments
from fednpg.models.mlp import MLP
from fednpg.policy.action_normaliser import ActionNormaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import ActionMap

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent
    from fednpg.learning.surrogate import Surrogate

STEPS = 30  # The fit takes this many Gauss-Newton steps.
CG_STEPS = 12  # Each of them takes this many steps of conjugate gradients.

# A clone that sees its history from the start learns to copy its last action, which in smooth logs
# is nearly right, and then fails on its own (Wen et al., 2020). So the first STEPS steps see only
# the present observation, and these further ones fit what that leaves unexplained.
HISTORY_STEPS = 15

# Each step tries these sizes. The best one's factor then scales the damping, as in the method of
# Levenberg and Marquardt.
DAMPING_FACTORS = {0.0: 4.0, 0.25: 2.0, 0.5: 1.0, 1.0: 0.3}
SIZES = tuple(DAMPING_FACTORS)
FIRST_DAMPING = 0.1
LEAST_DAMPING = 1e-5

# The exploration noise is what the clone leaves unexplained, within these shares of the logged
# actions' spread. At 0.3, the clone of a poor gait falls early.
LEAST_NOISE = 0.2
MOST_NOISE = 0.5
# A spread is this times a mean absolute deviation. For a normal distribution that is its standard
# deviation, but a few large actions, such as boluses, raise it far less.
_SPREAD_FACTOR = 1.25
_ROUNDING = 1e-6  # Logged draws with a smaller spread are constant.
_SHOWN_ACTIONS = 8
SMOOTHING = 0.05  # A random legal option replaces this share of the logged discrete actions.

MOMENT_MINIBATCHES = 8  # The observations' moments are measured on this many minibatches.
# Those moments count as this many iterations', since a move of the normaliser changes the clone.
NORMALISER_ITERATIONS = 50

CRITIC_ITERATIONS = 4  # After cloning, the policy stays for this long while the critic is fitted.
RAMP_ITERATIONS = 10  # Then η takes this long to rise to its full size.
LOG_FITS = 40  # Under replay, the critic takes so many iterations' steps on the logs alone.

log = logging.getLogger(__name__)


class _Minibatch(NamedTuple):
    """Some logged steps: their rows of features, their actions, and their action masks."""

    rows: Array
    choices: Array
    legal: Array


class _LoggedDraws(NamedTuple):
    """The mean and the spread of each continuous action in all the logs, where bounds are ±1."""

    mean: Array
    spread: Array

    @classmethod
    def of(cls, mean: Array, deviation: Array, mapping: ActionMap) -> "_LoggedDraws":
        """Find the spreads from mean absolute deviations.

        An action that never varies takes half its own size, and one that is zero half its bounds.
        """
        draws = mapping.draws
        sizes = np.abs(mean - mapping.inverse(np.zeros_like(mapping.centre))[:draws])
        of_constants = np.where(sizes > _ROUNDING, np.minimum(sizes, 1), 1) / 2
        spread = _SPREAD_FACTOR * deviation
        return cls(mean=mean, spread=np.where(spread > _ROUNDING, spread, of_constants))

    def normaliser(self, network: PolicyNetwork) -> ActionNormaliser:
        """Give the units in which most logged draws span −1 to 1, as between bounds they would."""
        if not ActionNormaliser.suits(network):
            return ActionNormaliser.identity(network.draws)
        return ActionNormaliser(mean=self.mean, scale=2 * self.spread)


def agent_clone(
    agent: "Agent", logs: Logs, random: np.random.Generator, server: AgentChannel
) -> Conversation[None]:
    """Take an agent's part in fitting the first policy. `random` draws minibatches of its logs."""
    spec = agent.spec
    network = spec.network

    # 1 and 2. Find the agent's weight, and pool the logs' moments for the two normalisers.
    increments = yield from _agent_moments(agent, logs, random, server)
    draws = yield from _agent_draws(spec, logs, server)
    shared = _first_state(spec, increments, draws)

    # 3. Fit the policy. A step's sizes are tried on another minibatch than gave its direction.
    parameters = shared.parameters
    for step in range(_step_count(spec)):
        problem = _likelihood(agent, logs, random, parameters, shared, step)
        held_out = _likelihood(agent, logs, random, parameters, shared, step)
        direction = yield from _agent_direction(spec, problem, server)
        candidates = [parameters + size * direction for size in SIZES]
        mean_log_ratios = [held_out.log_ratios(candidate).mean() for candidate in candidates]
        gains = np.fmax(mean_log_ratios, -1e6) * server.weight  # The floor also replaces a NaN.
        total_gains, _ = yield from server.all_reduce(gains, exact(len(SIZES)))
        parameters = candidates[total_gains.argmax()]

    # 4. Under replay, fit the critic to the logs.
    if spec.learning.replay:
        yield from _agent_critic(agent, replace(shared, parameters=parameters), random, server)

    # 5. Say how far the logged draws lie from the fitted ones.
    fitted = network.outputs(parameters, held_out.inputs)[:, : network.draws]
    errors = np.abs(held_out.choices[:, : network.draws] - fitted).mean(axis=0)
    agent.cloned = True
    yield from server.mean(errors, exact(network.draws))


def _agent_moments(
    agent: "Agent", logs: Logs, random: np.random.Generator, server: AgentChannel
) -> Conversation[Increments]:
    """Set the agent's weight, and give the sums of all agents' logged observations."""
    spec = agent.spec
    normaliser = spec.states.initial.normaliser
    observations = np.vstack(
        [
            spec.network.features.measured(_draw_minibatch(agent, logs, random).rows, number)
            for number in range(MOMENT_MINIBATCHES)
        ]
    )
    if not logs.live:
        replays = spec.learning.replay
        agent.log_comparison = LogComparison(
            features=observations[:, : spec.spaces.features].copy(),
            rewards=logs.outcomes.rewards if replays and logs.outcomes else None,
            live_steps=REPLAY_LIVE_STEPS if replays else 1,
        )
    if not spec.learning.normalise:
        observations = np.zeros_like(observations)  # The server is then to learn nothing of them.

    # The weight is that of a batch, or of shorter logs. It is never most of a secure sum.
    steps = spec.learning.steps_of(agent.index)
    server.weight = min(len(logs.choices), steps) if server.linear else steps
    magnitudes = moments.magnitudes(observations, normaliser)
    total_magnitudes, total_weight = yield from server.all_reduce(
        magnitudes, exact(len(magnitudes))
    )
    if server.aggregation.hides and total_weight > server.weight:
        server.weight = min(server.weight, total_weight - server.weight)

    own = Increments.none(len(normaliser.mean)).extended(observations, normaliser)
    own = own.without(moments.outlying(magnitudes, total_magnitudes, normaliser))
    own = trees.scaled(own, server.weight / len(observations))
    total, _ = yield from server.all_reduce(own, Increments.layout(1, normaliser))
    return total


def _agent_draws(spec: Spec, logs: Logs, server: AgentChannel) -> Conversation[_LoggedDraws]:
    """Pool the mean of the logged draws, and then their distances from it."""
    layout = exact(spec.network.draws)
    own = logs.choices[:, : spec.network.draws].astype(float)
    total, weight = yield from server.all_reduce(server.weight * own.mean(axis=0), layout)
    mean = total.astype(float) / weight
    distances = np.abs(own - mean).mean(axis=0)
    total, weight = yield from server.all_reduce(server.weight * distances, layout)
    return _LoggedDraws.of(mean, total.astype(float) / weight, spec.spaces.action_map)


def _agent_direction(spec: Spec, problem: "Surrogate", server: AgentChannel) -> Conversation[Array]:
    """Send the gradient and any Fisher products, and give the direction that the server finds."""
    vector = exact(spec.network.size, unlike=False)
    request, _ = yield from server.mean(problem.gradient, vector)
    while isinstance(request, Question):
        question = spec.codec.decode(request.payload, vector, ())
        request, _ = yield from server.mean(problem.fisher(question), vector)
    return spec.codec.decode(expected(Totals, request).payload, vector, ())


def _agent_critic(
    agent: "Agent", shared: SharedState, random: np.random.Generator, server: AgentChannel
) -> Conversation[None]:
    """Fit the action-value critic to the logs' steps, with the values of the clone."""
    spec = agent.spec
    parameters = shared.parameters.copy()
    spec.network.log_std(parameters)[:] = np.log(LEAST_NOISE / 2)
    shared = replace(shared, parameters=parameters)
    if not spec.critic:
        for _ in range(LOG_FITS):
            agent.fit_to_logs(shared, random)
        return

    has_experience = float(agent.has_experience)
    with_rewards, _ = yield from server.all_reduce(has_experience, NUMBER)
    if not _enough_for_a_critic(spec, with_rewards, server.aggregation.threshold):
        return
    (step,) = spec.critic.steps(1)
    for _ in range(LOG_FITS):
        term = trees.scaled(agent.fit_to_logs(shared, random), has_experience * server.weight)
        total, _ = yield from server.all_reduce(term, step.uplink)
        shared = _with_fit(spec.critic, shared, total)


def _enough_for_a_critic(spec: Spec, with_rewards: float, threshold: int) -> bool:
    """Say whether so many agents with rewards hide each one's terms, and outvote any liars."""
    return with_rewards >= max(threshold, smallest_cohort(spec.learning))


def _with_fit(critic: FederatedCritic[Any], shared: SharedState, total: object) -> SharedState:
    """Give the shared state after the critic's one step, from the total of the agents' terms."""
    (step,) = critic.steps(1)
    fit = critic.begin_fit(shared.critic, 1)
    return replace(shared, critic=step.apply(fit, step.message(fit, total)).state)


def _draw_minibatch(agent: "Agent", logs: Logs, random: np.random.Generator) -> _Minibatch:
    """Draw as many logged steps as the agent has in a surrogate, with replacement."""
    spec = agent.spec
    chosen = random.integers(len(logs.choices), size=spec.learning.samples_of(agent.index))
    rows = spec.network.features.packed(logs.seen(chosen, spec.spaces, spec.network.history))
    return _Minibatch(rows=rows, choices=logs.choices[chosen], legal=logs.legal[chosen])


def _likelihood(
    agent: "Agent",
    logs: Logs,
    random: np.random.Generator,
    parameters: Array,
    shared: SharedState,
    step: int,
) -> "Surrogate":
    """Draw a minibatch for this step of the fit, and give its surrogate with all advantages 1."""
    from fednpg.learning.surrogate import Surrogate  # It loads JAX, which a server does without.

    network = agent.spec.network
    minibatch = _draw_minibatch(agent, logs, random)
    count = len(minibatch.choices)

    # A few discrete actions are replaced at random, so that the clone still explores.
    noise = network.noise(parameters, count, random)
    if minibatch.legal.size:
        network.forbid(noise, minibatch.legal)
    replaced = random.random(minibatch.choices.shape) < SMOOTHING
    replaced[:, : network.draws] = False
    logged = shared.action_normaliser(minibatch.choices)
    choices = np.where(replaced, network.mode(noise), logged).astype(np.float32)

    inputs = network.features.normalised(minibatch.rows, shared.normaliser)
    if network.history.length and step < STEPS:
        inputs[:, network.history.features :] = 0

    ones = np.ones(count, np.float32)
    batch = Batch(
        observations=inputs,
        choices=choices,
        rewards=ones,
        legal=minibatch.legal,
        ends=np.ones(count, bool),
    )
    return Surrogate(network, parameters, batch, advantages=ones, random=random, std_rate=0.0)


def server_clone(
    spec: Spec, agents: ServerChannel, log_std: float | None
) -> tuple[SharedState, Moments]:
    """Take the server's part in fitting the first policy.

    Give the shared state that the run starts from, and the moments behind its normaliser.
    `log_std` is the user's own floor for the exploration, where the actions' bounds are ±1.
    """
    network = spec.network

    # 1 and 2. Total the agents' weights, and pool the logs' moments for the two normalisers.
    request, increments = _server_moments(spec, agents)
    request, draws = _server_draws(spec, agents, request)
    shared = _first_state(spec, increments, draws)

    # 3. Fit the policy.
    request, parameters = _server_fit(spec, agents, request, shared.parameters)

    # 4. Under replay, fit the critic to the logs.
    if spec.learning.replay:
        request, shared = _server_critic(spec, agents, request, shared)

    # 5. Set its exploration to what the fit leaves unexplained, but not too much or too little.
    scale = shared.action_normaliser.scale
    unexplained = _SPREAD_FACTOR * scale * agents.mean(request, exact(network.draws)).mean
    least = LEAST_NOISE * draws.spread if log_std is None else np.exp(log_std)
    noise = np.maximum(np.minimum(unexplained, MOST_NOISE * draws.spread), least)
    network.log_std(parameters)[:] = np.log(noise / scale)
    _announce(spec.spaces.action_map, draws, unexplained, noise)

    steps_per_iteration = sum(map(spec.learning.steps_of, range(spec.learning.agents)))
    behind = Moments.behind(shared.normaliser, NORMALISER_ITERATIONS * steps_per_iteration)
    return replace(shared, parameters=parameters), behind


def _announce(mapping: ActionMap, draws: _LoggedDraws, unexplained: Array, noise: Array) -> None:
    """Say how good the clone is and how widely it will explore, in the environment's units."""
    log.info("the clone is fitted")
    for action in range(min(mapping.draws, _SHOWN_ACTIONS)):
        unit = mapping.scale[action]
        log.info(
            "action %d: the logs have %.4g ± %.3g, of which ± %.2g is unexplained; "
            "the exploration noise starts at ± %.3g",
            action,
            mapping.centre[action] + unit * draws.mean[action],
            unit * draws.spread[action],
            unit * unexplained[action],
            unit * noise[action],
        )


def _server_draws(
    spec: Spec, agents: ServerChannel, request: Totals
) -> tuple[Totals, _LoggedDraws]:
    """Meet `_agent_draws`, starting with `request`. Give the next request too."""
    layout = exact(spec.network.draws)
    pooled = []
    for _ in ("mean", "deviation"):
        reply = agents.sum(request, layout).sum
        request, total = agents.totals(reply, layout)
        pooled.append(total.astype(float) / round(reply.weight))
    mean, deviation = pooled
    return request, _LoggedDraws.of(mean, deviation, spec.spaces.action_map)


def _server_moments(spec: Spec, agents: ServerChannel) -> tuple[Totals, Increments]:
    """Give the sums of all agents' logged observations, after the request that carries them."""
    magnitudes_layout = exact(3 * spec.network.features.width)
    magnitudes = agents.sum(None, magnitudes_layout).sum
    request, _ = agents.totals(magnitudes, magnitudes_layout)

    layout = Increments.layout(1, spec.states.initial.normaliser)
    total = agents.sum(request, layout, lambda senders, term: term.check(len(senders) * MAX_STEPS))
    return agents.totals(total.sum, layout)


def _server_fit(
    spec: Spec, agents: ServerChannel, request: Totals, parameters: Array
) -> tuple[Totals, Array]:
    """Run the Gauss-Newton steps, starting with `request`. Give the next request, and θ."""
    vector = exact(spec.network.size, unlike=False)
    gains_layout = exact(len(SIZES))

    def product(question: Array) -> Array:
        payload = spec.codec.encode(question, vector, ())
        return agents.mean(Question(critic=b"", payload=payload), vector).mean

    damping = FIRST_DAMPING
    for _ in range(_step_count(spec)):
        gradient = agents.mean(request, vector).mean
        direction = conjugate_gradients.solve(product, gradient, damping, CG_STEPS)
        direction = direction.astype(np.float32)

        request = replace(request, payload=spec.codec.encode(direction, vector, ()))
        total = agents.sum(request, gains_layout).sum
        request, gains = agents.totals(total, gains_layout)

        size = SIZES[gains.argmax()]
        parameters = parameters + size * direction
        damping = max(damping * DAMPING_FACTORS[size], LEAST_DAMPING)
    return request, parameters


def _server_critic(
    spec: Spec, agents: ServerChannel, request: Totals, shared: SharedState
) -> tuple[Totals, SharedState]:
    """Average the fits of a shared critic to the logs. Give the next request, and the state."""
    if not spec.critic:
        return request, shared
    request, with_rewards = agents.totals(agents.sum(request, NUMBER).sum, NUMBER)
    if _enough_for_a_critic(spec, with_rewards, agents.cohort.threshold):
        (step,) = spec.critic.steps(1)
        for _ in range(LOG_FITS):
            request, total = agents.totals(agents.sum(request, step.uplink).sum, step.uplink)
            shared = _with_fit(spec.critic, shared, total)
    return request, shared


def ramped(settings: Settings, iteration: int) -> Settings:
    """Give the settings for an iteration of a cloned run, in which η rises from zero.

    A full step on an unfitted critic's advantages would undo the clone.
    """
    waiting = 0 if settings.replay else CRITIC_ITERATIONS  # That critic is fitted before each step.
    progress = (iteration - waiting) / RAMP_ITERATIONS
    share = min(max(progress, 0.0), 1.0)
    return settings.model_copy(update={"eta": share * settings.eta})


def exact(length: int, unlike: bool = True) -> Layout[Array]:
    """Give the layout of an array that travels in 32 bits, whatever the run's `bits` is.

    Conjugate gradients do not bear quantisation. `unlike` says that the entries differ in scale.
    """
    return Layout(np.asarray, (Slot(length, 32, unlike=unlike),))


def _step_count(spec: Spec) -> int:
    return STEPS + HISTORY_STEPS if spec.network.history.length else STEPS


def _first_state(spec: Spec, total: Increments, draws: _LoggedDraws) -> SharedState:
    """Give the shared state that the fit starts from. `total` sums the logged observations."""
    network = spec.network
    shared = spec.states.initial
    normaliser = shared.normaliser
    parameters = shared.parameters.copy()
    network.log_std(parameters)[:] = 0  # This makes the fit of the draws one by least squares.

    constant = np.zeros(network.features.width, bool)
    if spec.learning.normalise:
        logged = Moments.behind(normaliser, 0.0).extended(total, 1, normaliser)
        normaliser = normaliser.moved_to(logged.mean, logged.spread)
        constant = logged.spread == 0

    if isinstance(network.model, MLP):
        # This is a view of `parameters`. The first layer's last row is its bias.
        input_weights = network.model.matrices(parameters)[0][:-1]
        # Nothing fits the weights of a feature that is constant in the logs, but it may vary later.
        input_weights[constant] = 0
        if network.history.length:
            input_weights[network.history.features :] = 0
    return replace(
        shared,
        parameters=parameters,
        normaliser=normaliser,
        action_normaliser=draws.normaliser(network),
    )
