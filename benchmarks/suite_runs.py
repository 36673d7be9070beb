"""One run of the suite: train a learner on a task, and give the return of its last policy."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
from ablations import ABLATIONS, Ablation
from families import told
from gymnasium.spaces import Box
from one_process import Federation
from suite_tasks import TASKS

FIRST_SEED = 1_000_000  # of the episodes that every controller is scored on


def mean_return(task, controller_of):
    """The mean over the task's sites. `controller_of(agent, env)` maps observations to actions."""
    returns = []
    for agent, factory in task.scored_at().items():
        env = factory()
        controller = controller_of(agent, env)
        for episode in range(task.episodes):
            observation, _ = env.reset(seed=FIRST_SEED + episode)
            total, over = 0.0, False
            while not over:
                observation, reward, terminated, truncated, _ = env.step(controller(observation))
                total += reward
                over = terminated or truncated
            returns.append(total)
    return float(np.mean(returns))


def _masks(env):
    return env.action_masks() if hasattr(env, "action_masks") else None


def floor(name):
    """The return of doing nothing: an action of zero.

    Where actions are discrete, it is the better of random ones and the first legal one.
    """
    task = TASKS[name]
    space = task.scored_at()[0]().action_space
    if isinstance(space, Box):
        return mean_return(task, lambda agent, env: lambda _: np.zeros(space.shape, space.dtype))

    def legal(env):
        return np.arange(space.n) if _masks(env) is None else np.flatnonzero(_masks(env))

    random = np.random.default_rng(0)
    task = replace(task, episodes=max(task.episodes, 200))
    return max(
        mean_return(task, lambda agent, env: lambda _: random.choice(legal(env))),
        mean_return(task, lambda agent, env: lambda _: legal(env)[0]),
    )


def reference(name):
    task = TASKS[name]
    if task.reference is None:
        return mean_return(task, lambda agent, env: env.unwrapped.best)
    return task.reference() if callable(task.reference) else task.reference


def controllers(run):
    """For `mean_return`: each agent's policy as the run has it then, with deterministic actions."""

    def controller(agent, env):
        policy = run.policy(agent)
        return lambda observation: policy.predict(observation, action_masks=_masks(env))[0]

    return controller


def ours(name, seed, settings, without=None, budget=1.0):
    """The federation's return, with `settings` laid over the task's, and `without` one rule.

    `budget` is a factor on the task's steps.
    """
    logging.getLogger("fednpg").setLevel(logging.ERROR)
    task = TASKS[name]
    ablation = ABLATIONS[without] if without else Ablation(())
    with ExitStack() as stack:
        for target, stand_in in (ablation.replaced or {}).items():
            stack.enter_context(patch(target, stand_in))
        own = dict(task.settings)
        settings = settings | (ablation.settings or {})
        if settings.get("replay"):  # It has its own length of a batch.
            own.pop("steps", None)
        settings = own | settings
        run = Federation(task.sites, seed=seed, **settings)
        steps_an_iteration = len(task.sites) * run.settings.steps[0]
        run.trained(round(budget * task.steps / steps_an_iteration))
    return mean_return(task, controllers(run))


def ppo(name, seed):
    """PPO's return after as many steps, with all the sites' data in one place.

    Where our agents keep a personal part, PPO is told each site by a one-hot.
    """
    from peer import ppo_controller  # it loads PyTorch

    task = TASKS[name]
    sites = list(task.sites[:8])  # a task with more has them all alike
    if not task.settings.get("personal"):
        controller = ppo_controller(sites, task.steps, seed)
        return mean_return(task, lambda agent, env: controller)
    sites = [partial(told, make, site) for site, make in enumerate(sites)]
    controller = ppo_controller(sites, task.steps, seed)
    one_hots = np.eye(len(sites))
    return mean_return(
        task, lambda agent, env: lambda seen: controller(np.append(seen, one_hots[agent]))
    )
