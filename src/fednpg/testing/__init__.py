"""What every algorithm must do, ours included, as checks on tasks with known answers."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

from fednpg.algorithms.guard import Guarded
from fednpg.errors import FedNPGError, InputError
from fednpg.federation.cohort import TooFewAgents
from fednpg.federation.dry_run import try_out
from fednpg.presets import resolve
from fednpg.storage.tensors import load_tree, save_tree
from fednpg.testing.federation import Federation
from fednpg.testing.tasks import Aim, Echo

# Each check is given such a function, which makes a federation from a `task` and any settings.
Make = Callable[..., Federation]

_SMALL = {"agents": 4, "steps": 64, "hidden": (8,), "critic_hidden": (8,)}
ITERATIONS = 80  # An algorithm must learn within so many.
_TEST_EVERY = 5  # While it learns, its policy is tested after so many.


def it_nears_a_continuous_optimum(make: Make) -> None:
    """Check that the policy comes close to the best one of `Aim`."""
    _require_learning(make(gamma=0))


def it_finds_a_discrete_optimum_among_legal_actions(make: Make) -> None:
    """Check that the policy becomes the best one of `Echo`, and takes no illegal action."""
    federation = make(task=Echo)
    observations = [0, 1, 2]
    masks = np.array([Echo.legal_actions(observation) for observation in observations])
    for _ in range(ITERATIONS // _TEST_EVERY):
        last = federation.iterate(_TEST_EVERY)[-1]
        actions, _ = federation.server.policy().predict(np.array(observations), action_masks=masks)
        if actions.tolist() == observations and (last.mean_return or 0) > 0.7:
            return
    raise InputError(f"after {ITERATIONS} iterations it earns {last.mean_return:.2f} of 1")


def it_learns_with_half_the_agents_and_4_bits(make: Make) -> None:
    """Check that it still learns `Aim` under selection and quantisation."""
    _require_learning(make(gamma=0, participation=0.5, bits=4))


def it_learns_under_secure_aggregation(make: Make) -> None:
    """Check that it still learns `Aim` when the terms are masked."""
    _require_learning(make(gamma=0, secure=True))


def a_resumed_run_equals_one_left_alone(make: Make) -> None:
    """Check that a checkpoint holds all of the algorithm's state."""
    whole = make(participation=0.5)
    resumed = make(participation=0.5)
    whole.iterate(5)
    next_iteration = whole.server.shared.iteration
    agents = {str(index): client.save(next_iteration) for index, client in enumerate(whole.clients)}
    with TemporaryDirectory() as folder:
        file = Path(folder, "checkpoint")
        save_tree(file, "checkpoint", {"server": whole.server.save(), "agents": agents}, None)
        saved, _ = load_tree(file, "checkpoint")
    resumed.server.restore(saved["server"])
    for index, client in enumerate(resumed.clients):
        list(client.restore(saved["agents"][str(index)]))  # It restores as it is iterated.
    _require_equal(whole, resumed, "keep all state in the trees, and draw from problem.random")


def the_order_of_replies_changes_nothing(make: Make) -> None:
    """Check that two runs with one seed agree, though their replies come in opposite orders."""
    forward = make()
    backward = make()
    backward.tamper = lambda replies: dict(reversed(replies.items()))
    _require_equal(forward, backward, "draw only from problem.random")


def an_agent_that_sat_out_catches_up(make: Make) -> None:
    """Check that replaying missed updates gives an agent the server's state, bit for bit."""
    for bits in (3, 32):
        outcomes = make(participation=0.25, bits=bits).iterate(12)
        if any(outcome.repaired for outcome in outcomes):
            raise InputError("`direction` must depend on its arguments alone")


def it_goes_on_when_an_agent_is_lost(make: Make) -> None:
    """Check that an agent whose replies are lost for one iteration takes part again."""
    federation = make()
    federation.iterate(2)
    federation.tamper = lambda replies: {agent: replies[agent] for agent in replies if agent != 0}
    federation.iterate(1)
    federation.tamper = lambda replies: replies
    last = federation.iterate(2)[-1]
    if len(last.participants) != _SMALL["agents"]:
        raise InputError("the agent did not return")


def constant_rewards_keep_everything_finite(make: Make) -> None:
    """Check that no term and no parameter becomes NaN when there is nothing to learn."""
    for reward in (lambda _: 0.0, lambda _: 1.0):
        federation = make(task=partial(Aim, reward))
        outcomes = federation.iterate(4)
        left_out = any(outcome.left_out for outcome in outcomes)
        if left_out or not np.isfinite(federation.server.shared.parameters).all():
            raise InputError("a term is not finite; guard each division by zero")


def no_message_grows_with_the_batch(make: Make) -> None:
    """Check that an agent's largest reply has the same size for short and long batches."""
    largest_sizes = set()
    for steps in (64, 256):
        federation = make(steps=steps)
        federation.iterate(2)
        sizes = [len(reply) for _, replies in federation.traffic for reply in replies.values()]
        largest_sizes.add(max(sizes))
    if len(largest_sizes) != 1:
        raise InputError("a term must be a mean over the batch, and hold no trajectory")


CHECKS = (
    it_nears_a_continuous_optimum,
    it_finds_a_discrete_optimum_among_legal_actions,
    it_learns_with_half_the_agents_and_4_bits,
    it_learns_under_secure_aggregation,
    a_resumed_run_equals_one_left_alone,
    the_order_of_replies_changes_nothing,
    an_agent_that_sat_out_catches_up,
    it_goes_on_when_an_agent_is_lost,
    constant_rewards_keep_everything_finite,
    no_message_grows_with_the_batch,
)


def maker(algo: str | type, **settings: Any) -> Make:
    """Give the function with which a check makes small federations that run `algo`.

    In those, a user's algorithm is held to the contract at every call.
    """

    def make(task: Callable[[], gym.Env[Any, Any]] = Aim, **changes: Any) -> Federation:
        federation = Federation([task], resolve(_SMALL | settings | changes | {"algo": algo}))
        for spec in (federation.spec, *federation.agent_specs):
            if isinstance(spec.method, Guarded):
                spec.method.checking = True
        return federation

    return make


def check_algorithm(algo: str | type, **settings: Any) -> list[str]:
    """Run the checks that our own algorithms pass. If all pass, give their names.

    Otherwise it raises an `InputError` that names each one that fails. The check of secure
    aggregation needs the extra `sites`, and is left out without it.

    Args:
        algo: A subclass of `Algorithm`, or its module:Class.
        settings: Any that it needs to learn small tasks quickly, such as a learning rate.
    """
    make = maker(algo, **settings)
    try_out(make().spec)
    passed = []
    failed = []
    for check in CHECKS:
        if check is it_learns_under_secure_aggregation and not find_spec("cryptography"):
            continue
        name = check.__name__.replace("_", " ")
        try:
            check(make)
            passed.append(name)
        except (FedNPGError, TooFewAgents) as error:
            failed.append(f"{name} ({error})")
    if failed:
        raise InputError(f"the algorithm fails these checks: {'; '.join(failed)}")
    return passed


def _require_learning(federation: Federation) -> None:
    """Train on `Aim` until the actions are within 0.1 of the best. They start 0.3 from those."""
    states = np.linspace(-1, 1, 21)[:, None]
    for _ in range(ITERATIONS // _TEST_EVERY):
        federation.iterate(_TEST_EVERY)
        actions, _ = federation.server.policy().predict(states)
        error = np.sqrt(np.mean((actions - states / 2) ** 2))
        if error < 0.1:
            return
    raise InputError(f"after {ITERATIONS} iterations its actions are {error:.2f} from the best")


def _require_equal(one: Federation, other: Federation, advice: str) -> None:
    """Run two federations for a few iterations, after which their shared states must be equal."""
    one.iterate(5)
    other.iterate(5)
    if one.server.shared != other.server.shared:
        raise InputError(f"two runs differ; {advice}")
