"""Iterations on made-up batches, to compile an agent's functions or to try the user's algorithm."""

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
from fednpg.federation.local_steps import Alone
from fednpg.federation.messages import Contribute, Probe
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces

_EPISODE_STEPS = 8  # A made-up batch goes through this many states, again and again.
_TRIAL_ITERATIONS = 3
_TRIAL_SETTINGS = {
    "agents": 1,
    "steps": (64,),
    "episodes": None,
    "secure": False,
    "robust": False,
    "info": (),
}


class Direct(Transport):
    """A transport to clients in this process, which still get and give only bytes.

    Attributes:
        clients: The clients, in the order of their agents' numbers.
        refused: Each agent that was refused or expelled, with the reason. Neither raises.
    """

    def __init__(self, clients: Sequence[Client]) -> None:
        self.clients = list(clients)
        self.refused: list[tuple[int, str]] = []

    def available(self) -> list[int]:
        return list(range(len(self.clients)))

    def exchange(self, requests: Mapping[int, bytes]) -> dict[int, bytes]:
        return {agent: self.clients[agent].handle(request) for agent, request in requests.items()}

    def refuse(self, agent: int, reason: str) -> None:
        self.refused.append((agent, reason))

    def expel(self, agent: int, reason: str) -> None:
        self.refuse(agent, reason)


class _MadeUp(Collector):
    """A collector of random batches, in the shapes of real ones."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        network = behaviour.network
        random = np.random.default_rng(iteration)
        features = random.integers(2, size=(_EPISODE_STEPS, self._spaces.features)).astype(float)
        rows = network.first_rows(features)[np.arange(steps) % _EPISODE_STEPS]
        noise = network.noise(behaviour.parameters, steps, random)
        steps_left = np.arange(steps)[::-1]
        mask_width = sum(network.groups) if self._spaces.masked else 0
        return Batch(
            observations=rows,
            choices=network.mode(noise).astype(np.float32),
            rewards=random.normal(size=steps),
            legal=np.ones((steps, mask_width), bool),
            ends=steps_left % _EPISODE_STEPS == 0,
            final_observations=rows[:0],
        )

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        return iter(())


def warm_up(agent: Agent) -> None:
    """Compile what an iteration runs at this agent, so that no deadline or metric counts that."""
    spec = agent.spec
    shared = spec.states.initial
    behaviour = spec.behaviour(shared)
    steps = spec.learning.steps_of(agent.index)
    twin = agent.frozen()  # The work is done on a copy, so that the agent's state stays as it is.

    agent.collector.warm_up(behaviour)
    if not isinstance(spec.method, Algorithm):  # The method of a private run has no surrogate.
        return

    batch = _MadeUp(spec.spaces).collect(behaviour, steps, iteration=0)
    twin.critic.remember(batch, iteration=0, stream=0)
    batch = batch.normalised(spec.network.features, shared.normaliser)
    targets = twin.targets(shared, batch)
    twin.critic.warm_up(shared, targets)
    estimate = twin.estimate(shared, batch, targets)
    problem = twin.surrogate(shared, estimate, Contribute(critic=b"", centre=0.0, scale=1.0), steps)

    vector = shared.parameters  # Any vector of this shape serves as a question, or a direction.
    state, _ = spec.algorithm.contribute(twin.state.algorithm, shared, problem, agent.index)
    if spec.algorithm.answers:
        spec.algorithm.answer(state, shared, problem, vector)
    for aim in (0.0, 1.0):  # One size and a ladder of sizes are compiled separately.
        twin.measure(problem, vector, Probe(critic=b"", size=0.0, broadcast=b"", aim=aim))
    if spec.learning.personal:
        twin.personalise(problem, vector, size=1.0)


def try_out(spec: Spec) -> bool:
    """Run the user's algorithm for a few iterations, and raise if it breaks the contract.

    The trial has one agent and plain sums. A built-in algorithm needs none. The result says
    whether the KL radius sizes the algorithm's steps.
    """
    algorithm = spec.method.inner if isinstance(spec.method, Alone) else spec.method
    if not isinstance(algorithm, Guarded):
        return True
    spec = copy(spec)
    spec.learning = spec.learning.model_copy(update=_TRIAL_SETTINGS)
    settings = Settings.model_construct(**spec.learning.values(), delta=0.01)
    client = Client(index=0, spec=spec, collector=_MadeUp(spec.spaces), seed=0)
    server = Server(settings, spec, Direct([client]))

    steps = []
    with algorithm.on_trial():
        for _ in range(_TRIAL_ITERATIONS):
            # This error means that a term was not finite, and the made-up numbers may be to blame.
            with suppress(TooFewAgents):
                steps.append(server.iterate().step)
        algorithm.restarted(algorithm.agent_state)
    return isinstance(spec.method, Alone) or not steps or any(step.has_radius for step in steps)
