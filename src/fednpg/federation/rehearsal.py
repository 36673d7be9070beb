"""An iteration's work on a made-up batch: to compile it, and to try the user's algorithm."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np

from fednpg import trees
from fednpg.algorithms.base import Pooled, Sent
from fednpg.algorithms.guard import Broken, Guarded
from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.errors import InputError
from fednpg.federation.rules import Rules
from fednpg.learning.surrogate import Surrogate

ITERATIONS = 3


def made_up(rules: Rules, steps: int) -> tuple[Batch, Surrogate]:
    """A normalised batch in the shapes of a real one, and its surrogate."""
    network, shared, random = rules.network, rules.initial, np.random.default_rng(0)
    states = network.features.packed(random.integers(2, size=(8, rules.spaces.features)) * 1.0)
    inputs = rules.behaviour(shared).inputs(states)[np.arange(steps) % 8]
    choices = network.mode(network.noise(shared.parameters, steps, random)).astype("f")
    rewards, ends, none = random.normal(size=steps), np.arange(steps)[::-1] % 8 == 0, np.arange(0)
    legal = np.ones((steps, sum(network.groups) * rules.spaces.masked), bool)
    batch = Batch(inputs, choices, rewards, ends, none, inputs[:0], none, legal)
    count = steps if rules.learning.episodes else None
    advantages = rewards.astype("f")
    return batch, Surrogate(
        network, shared.parameters, batch, advantages, random, 1.0, count, rules.learning.thinning
    )


def try_out(rules: Rules) -> None:
    """Run both halves of the user's algorithm, and refuse one that breaks the contract."""
    if not isinstance(algorithm := rules.algorithm, Guarded):
        return
    before, (_, problem) = _attributes(algorithm.inner), made_up(rules, 64)
    shared, agent, server = rules.initial, algorithm.agent_state, algorithm.server_state

    def ask(state: Any, answers: list[Array], question: Array) -> Pooled[Array]:
        answers.append(algorithm.answer(state, shared, problem, question))
        return Pooled(answers[-1].astype(float), 64)

    try:
        for iteration in range(1, ITERATIONS + 1):
            agent, term = algorithm.contribute(agent, shared, problem, 0)
            mean, answers = Pooled(trees.scaled(term, np.float64(1)), 64), list[Array]()
            server, proposal = algorithm.combine(server, shared, mean, partial(ask, agent, answers))
            try:
                broadcast, _, carried = rules.received(
                    shared, rules.broadcast(shared, proposal.broadcast)
                )
            except InputError:  # a run skips such a step, and made-up numbers may be to blame
                continue
            agent = algorithm.settle(agent, Sent(term, *answers[-1:]), broadcast)
            shared = replace(shared, iteration=iteration + 1, carried=carried)
        algorithm.restarted(agent)
    except Broken as error:
        raise InputError(str(error)) from error
    for name, value in _attributes(algorithm.inner).items():
        if before.get(name) != value:
            raise InputError(
                f"{rules.learning.algo} changes self.{name} as it runs, which cannot be saved; "
                "keep that in the state that contribute or combine is given and returns"
            )


def _attributes(algorithm: object) -> dict[str, bytes]:
    """A picture of all that could hold a state."""
    members, pictures = {**vars(type(algorithm)), **vars(algorithm)}, {}
    for name, value in members.items():
        cached = isinstance(getattr(type(algorithm), name, None), cached_property)
        if not (cached or callable(value) or name.startswith("__") or name == "network"):
            with suppress(Exception):
                pictures[name] = cloudpickle.dumps(value)
    return pictures
