"""What every algorithm must do, ours included, as checks on tasks with known answers."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from fednpg.errors import FedNPGError, InputError
from fednpg.federation.cohort import TooFewAgents
from fednpg.federation.dry_run import try_out
from fednpg.presets import resolve
from fednpg.storage.tensors import load_tree, save_tree
from fednpg.testing.federation import Federation

Make = Callable[..., Federation]  # from settings, and `task`

_SMALL = {"agents": 4, "steps": 64, "hidden": (8,), "critic_hidden": (8,)}
ITERATIONS = 80  # in which an algorithm must learn


class Aim(gym.Env[Any, Any]):
    """The best action is half of the observation."""

    observation_space = action_space = Box(-1, 1, (1,))

    def __init__(self, pay: Callable[[float], float] = lambda miss: -(miss**2)) -> None:
        self._pay, self._time, self._shown = pay, 0, np.zeros(1, "f")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._time = 0
        return self._show(), {}

    def step(self, action: Any) -> Any:
        reward, self._time = self._pay(float(action[0] - self._shown[0] / 2)), self._time + 1
        return self._show(), reward, self._time == 5, False, {}

    def _show(self) -> Any:
        self._shown = self.np_random.uniform(-1, 1, 1).astype("f")
        return self._shown


class Echo(gym.Env[Any, Any]):
    """The best action is the observation. Another one is illegal, and raises an error."""

    observation_space = action_space = Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._shown = int(self.np_random.integers(3))
        return self._shown, {}

    def action_masks(self) -> list[bool]:
        return [it != (self._shown + 1) % 3 for it in range(3)]

    def step(self, action: Any) -> Any:
        _require(self.action_masks()[action], "an illegal action was taken")
        return self._shown, float(action == self._shown), True, False, {}


def _learns(federation: Federation) -> None:
    states = np.linspace(-1, 1, 21)[:, None]  # before training, the error is 0.3
    for _ in range(ITERATIONS // 5):
        federation.iterate(5)
        actions, _ = federation.server.policy().predict(states)
        if (error := np.sqrt(np.mean((actions - states / 2) ** 2))) < 0.1:
            return
    _require(False, f"after {ITERATIONS} iterations its actions are {error:.2f} from the best")


def it_nears_a_continuous_optimum(make: Make) -> None:
    _learns(make(gamma=0))


def it_finds_a_discrete_optimum_among_legal_actions(make: Make) -> None:
    federation, masks = make(task=Echo), ~np.roll(np.eye(3, dtype=bool), 1, axis=1)
    for _ in range(ITERATIONS // 5):
        last = federation.iterate(5)[-1]
        actions, _ = federation.server.policy().predict(np.arange(3), action_masks=masks)
        if actions.tolist() == [0, 1, 2] and (last.mean_return or 0) > 0.7:
            return
    _require(False, f"after {ITERATIONS} iterations it earns {last.mean_return:.2f} of 1")


def it_learns_with_half_the_agents_and_4_bits(make: Make) -> None:
    _learns(make(gamma=0, participation=0.5, bits=4))


def it_learns_under_secure_aggregation(make: Make) -> None:
    _learns(make(gamma=0, secure=True))


def a_resumed_run_equals_one_left_alone(make: Make) -> None:
    whole, resumed = (make(participation=0.5) for _ in range(2))
    whole.iterate(5)
    agents = {str(at): it.save(6) for at, it in enumerate(whole.clients)}
    with TemporaryDirectory() as folder:
        file = Path(folder, "checkpoint")
        save_tree(file, "checkpoint", {"server": whole.server.save(), "agents": agents}, None)
        saved, _ = load_tree(file, "checkpoint")
    resumed.server.restore(saved["server"])
    for at, client in enumerate(resumed.clients):
        list(client.restore(saved["agents"][str(at)]))
    _require_equal(whole, resumed, "keep all state in the trees, and draw from problem.random")


def the_order_of_replies_changes_nothing(make: Make) -> None:
    forward, backward = make(), make()
    backward.tamper = lambda replies: dict(reversed(replies.items()))
    _require_equal(forward, backward, "draw only from problem.random")


def an_agent_that_sat_out_catches_up(make: Make) -> None:
    for bits in (3, 32):
        outcomes = make(participation=0.25, bits=bits).iterate(12)
        repaired = any(it.repaired for it in outcomes)
        _require(not repaired, "`direction` must depend on its arguments alone")


def it_goes_on_when_an_agent_is_lost(make: Make) -> None:
    federation = make()
    federation.iterate(2)
    federation.tamper = lambda replies: {agent: it for agent, it in replies.items() if agent}
    federation.iterate(1)
    federation.tamper = lambda replies: replies
    _require(len(federation.iterate(2)[-1].participants) == 4, "the agent did not return")


def constant_rewards_keep_everything_finite(make: Make) -> None:
    for pay in (lambda _: 0.0, lambda _: 1.0):
        federation = make(task=partial(Aim, pay))
        outcomes = federation.iterate(4)
        lost = [why for it in outcomes for why in it.left_out.values()]
        finite = np.isfinite(federation.server.shared.parameters).all()
        _require(bool(finite) and not lost, "a term is not finite; guard each division by zero")


def no_message_grows_with_the_batch(make: Make) -> None:
    sizes = set()
    for steps in (64, 256):
        federation = make(steps=steps)
        federation.iterate(2)
        sizes.add(max(len(it) for _, replies in federation.traffic for it in replies.values()))
    _require(len(sizes) == 1, "a term must be a mean over the batch, and hold no trajectory")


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
    def make(task: Callable[[], gym.Env[Any, Any]] = Aim, **changes: Any) -> Federation:
        return Federation([task], resolve(_SMALL | settings | changes | {"algo": algo}))

    return make


def check_algorithm(algo: str | type, **settings: Any) -> list[str]:
    """Run the checks that our own algorithms pass. If all pass, give their names.

    Otherwise it raises an `InputError` that names each one that fails.
    That of secure aggregation needs the
    extra `sites`, and is left out without it.

    Args:
        algo: A subclass of `Algorithm`, or its module:Class.
        settings: Any that it needs to learn small tasks quickly, such as a learning rate.
    """
    make, passed, failed = maker(algo, **settings), [], []
    try_out(make().spec)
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


def _require_equal(one: Federation, other: Federation, advice: str) -> None:
    one.iterate(5)
    other.iterate(5)
    _require(one.server.shared == other.server.shared, f"two runs differ; {advice}")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InputError(fault)
