"""Work on made-up batches: to compile an agent's, and to try the user's algorithm."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy

import numpy as np

from fednpg.algorithms.base import Algorithm
from fednpg.algorithms.guard import Guarded
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.steps import Batch
from fednpg.config import Settings
from fednpg.federation.agent import Agent
from fednpg.federation.client import Client
from fednpg.federation.cohort import TooFewAgents, Transport
from fednpg.federation.messages import Contribute, Probe
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces


class Direct(Transport):
    """To clients in this process, with nothing between them and the server but bytes."""

    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = list(clients)
        self.refused: list[tuple[int, str]] = []

    def available(self) -> list[int]:
        return list(range(len(self.clients)))

    def exchange(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        return {agent: self.clients[agent].handle(it) for agent, it in requests.items()}

    def refuse(self, agent: int, reason: str) -> None:
        self.refused.append((agent, reason))

    def expel(self, agent: int, reason: str) -> None:
        self.refuse(agent, reason)


class _MadeUp(Collector):
    """Batches in the shapes of real ones."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        network, random = behaviour.network, np.random.default_rng(iteration)
        states = network.first_rows(random.integers(2, size=(8, self._spaces.features)) * 1.0)
        rows = states[np.arange(steps) % 8]
        choices = network.mode(network.noise(behaviour.parameters, steps, random)).astype("f")
        rewards, ends = random.normal(size=steps), np.arange(steps)[::-1] % 8 == 0
        legal = np.ones((steps, sum(network.groups) * self._spaces.masked), bool)
        return Batch(
            observations=rows,
            choices=choices,
            rewards=rewards,
            legal=legal,
            ends=ends,
            final_observations=rows[:0],
        )

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        return iter(())


def warm_up(agent: Agent) -> None:
    """Compile what an iteration runs, so that no deadline and no metric counts that."""
    spec, twin = agent.spec, agent.frozen()
    shared, steps = spec.states.initial, spec.learning.steps_of(agent.index)
    agent.collector.warm_up(spec.behaviour(shared))
    if not isinstance(spec.method, Algorithm):  # only an algorithm works on a surrogate
        return
    behaviour = spec.behaviour(shared)
    batch = _MadeUp(spec.spaces).collect(behaviour, steps, 0)
    batch = batch.normalised(spec.network.features, shared.normaliser)
    if targets := twin.targets(shared, batch):
        targets.linearised(spec.states.fit(shared, ()))
    estimate = twin.estimate(shared, batch, targets)
    problem = twin.surrogate(shared, estimate, Contribute(b"", 0.0, 1.0), steps)
    state, _ = spec.algorithm.contribute(twin.state.algorithm, shared, problem, agent.index)
    if spec.algorithm.answers:
        spec.algorithm.answer(state, shared, problem, shared.parameters)
    for aim in (0.0, 1.0):
        twin.measure(problem, shared.parameters, Probe(b"", 0.0, b"", aim))
    if spec.learning.personal:
        twin.personalise(problem, shared.parameters, 1.0)


def try_out(spec: Spec) -> bool:
    """Refuse an algorithm of the user's that breaks the contract, in three plain iterations.

    It gives whether the KL radius sizes the algorithm's steps.
    """
    if not isinstance(algorithm := spec.method, Guarded):
        return True
    spec = copy(spec)
    alone = {"agents": 1, "steps": (64,), "episodes": None, "secure": False, "robust": False}
    spec.learning = spec.learning.model_copy(update=alone | {"info": ()})
    settings = Settings.model_construct(**spec.learning.values(), delta=0.01)
    server = Server(settings, spec, Direct([Client(0, spec, _MadeUp(spec.spaces), 0)]))
    steps = []
    with algorithm.on_trial():
        for _ in range(3):
            with suppress(TooFewAgents):  # a term was not finite; made-up numbers may be to blame
                steps.append(server.iterate().step)
        algorithm.restarted(algorithm.agent_state)
    return not steps or any(step.has_radius for step in steps)
