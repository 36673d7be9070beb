"""`--local-steps K`: between two aggregations, an agent takes K steps under a θ of its own.

Each step is on a fresh batch. The first K − 1 are taken here, with no exchange. The last batch goes
through the usual round, in which the algorithm's term is the whole change that the agent has made.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fednpg.aggregation.codec import Codec
from fednpg.algorithms.base import AnyAlgorithm, LocalAlgorithm, Pooled, Sent, SharedState
from fednpg.arrays import Array
from fednpg.config import Settings
from fednpg.federation import step_size
from fednpg.federation.messages import Contribute
from fednpg.federation.step_size import Effects
from fednpg.learning.calibration import Normalisation

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent
    from fednpg.learning.surrogate import Surrogate


def take_local_steps(agent: "Agent", shared: SharedState) -> SharedState:
    """Take all of an iteration's local steps but the last. Give the state to sample that under.

    That state has the agent's own θ. In place of the iteration it counts the agent's batches, so
    that each has random streams of its own.
    """
    spec = agent.spec
    count = spec.learning.local_steps
    if count == 1:
        return shared
    algorithm: Any = spec.algorithm
    local = replace(shared, iteration=(shared.iteration - 1) * count + 1)
    for _ in range(count - 1):
        batch = agent.sample(local)
        agent.keep(episodes=agent.state.episodes.extended(batch))
        batch = batch.normalised(spec.network.features, local.normaliser, local.action_normaliser)
        estimate = agent.estimate(local, batch, agent.targets(local, batch))

        # The other agents' advantages are not known, so these are standardised by themselves.
        own = Normalisation()
        if spec.learning.standardise:
            own = Normalisation.of(estimate.sums, len(batch))
        request = Contribute(critic=b"", centre=own.centre, scale=own.scale)
        problem = agent.surrogate(local, estimate, request, spec.weight(agent.index, len(batch)))

        state, change = algorithm.local_step(agent.state.algorithm, shared, problem, agent.index)
        agent.keep(algorithm=state)
        parameters = local.parameters + np.asarray(change, np.float32)
        local = replace(local, iteration=local.iteration + 1, parameters=parameters)
    return local


class Halves(NamedTuple):
    """All three states of an algorithm that one agent runs by itself."""

    agent: object
    server: object
    carried: object


class Alone(LocalAlgorithm[Halves, Any, Any]):
    """Local steps for an algorithm that has none: each is an iteration of a federation of one.

    So a natural-gradient algorithm takes local natural-gradient steps, each within the KL radius,
    and the agents' changes are averaged.
    """

    def __init__(self, inner: AnyAlgorithm) -> None:
        super().__init__(inner.learning, inner.network)
        self.inner = inner
        self.agent_state = Halves(inner.agent_state, inner.server_state, inner.carried)
        self._codec = Codec(32, inner.learning.seed)
        # η is the server's factor on the mean change, so a local step has none.
        rule = inner.learning.local_rule
        self._settings = Settings.model_construct(**vars(rule)) if rule else Settings(delta=0.01)

    def local_step(
        self, state: Halves, shared: SharedState, problem: "Surrogate", agent: int
    ) -> tuple[Halves, Array]:
        inner = self.inner
        own = replace(shared, parameters=problem.parameters, carried=state.carried)
        samples = len(problem.advantages)
        agent_state, term = inner.contribute(state.agent, own, problem, agent)
        answers = []

        def ask(vector: Array, fisher: bool = False) -> Pooled[Array]:
            if fisher:
                return Pooled(problem.fisher(vector), samples)
            answers.append(inner.answer(agent_state, own, problem, vector))
            return Pooled(answers[-1], samples)

        server_state, proposal = inner.combine(state.server, own, Pooled(term, samples), ask)
        # The broadcast gets the form in which it would have arrived.
        layout = inner.downlink(shared.iteration)
        payload = self._codec.encode(proposal.broadcast, layout, ())
        broadcast = self._codec.decode(payload, layout, ())
        direction, carried = inner.direction(own, broadcast)
        sent = Sent(term, answer=answers[-1] if answers else None, share=problem.share)
        agent_state = inner.settle(agent_state, sent, broadcast)

        def probe(size: float, aim: float) -> Effects:
            return step_size.measured(problem, direction, size, ladder=bool(aim))

        share = problem.batch.policy_steps / samples
        step = step_size.choose(self._settings, shared.iteration, proposal.curvature, probe, share)
        return Halves(agent_state, server_state, carried), np.float32(step.size) * direction
