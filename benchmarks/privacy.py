"""Returns under `--epsilon`. Each is the mean of 20 episodes with deterministic actions.

Noise and episodes follow no seed, so no run repeats. Name the studies, or none for all:

    python benchmarks/privacy.py 8 8-secure   # CartPole at the defaults, with so many agents
    python benchmarks/privacy.py pendulum     # InvertedPendulum against ε
"""

import sys
from statistics import mean

import gymnasium as gym
import numpy as np
from studies import carry_out, folder, seeded
from tables import listed, merge_table
from threadpoolctl import threadpool_limits

import fednpg
from fednpg.collectors.steps import Batch
from fednpg.testing.federation import Federation

CARTPOLE, LIMIT = "CartPole-v1", 500
EVAL_EVERY = 10
FEDERATIONS = ("2-secure", "8", "8-secure")


def played(behaviour, count, explore=True):
    """So many episodes of CartPole, stepped together."""
    env, network = gym.make_vec(CARTPOLE, count), behaviour.network
    weights, random = network.unflatten(behaviour.parameters), np.random.default_rng()
    states, actions = np.empty((count, LIMIT + 1, 4)), np.empty((count, LIMIT, 1), np.float32)
    lengths, fell = np.zeros(count, int), np.zeros(count, bool)
    states[:, 0], _ = env.reset()
    for step in range(LIMIT):
        logits = network.apply(weights, behaviour.normaliser(states[:, step]))
        right = logits[:, 1] - logits[:, 0] + explore * random.logistic(size=count) > 0
        actions[:, step, 0] = right
        states[:, step + 1], _, terminated, truncated, _ = env.step(right.astype(int))
        first = (terminated | truncated) & (lengths == 0)
        lengths[first], fell[first] = step + 1, terminated[first]
        if lengths.all():
            break
    return list(map(_episode, states, actions, lengths, fell))


def _episode(states, actions, length, fell):
    cuts, ends = np.array([] if fell else [length - 1], int), np.arange(length) == length - 1
    rewards = np.ones(length)
    return Batch(
        observations=states[:length],
        choices=actions[:length],
        rewards=rewards,
        ends=ends,
        truncations=cuts,
        final_observations=states[cuts + 1],
        returns=np.array([length]),
    )


class Together:
    """Every agent's collector at once, which takes a fraction of the time of one for each."""

    def __init__(self, count):
        self.count, self.iteration, self.left = count, 0, iter(())
        self.returns = []  # each iteration's true mean, which the server never sees

    def episodes(self, behaviour, iteration):
        if iteration != self.iteration:
            episodes = played(behaviour, self.count)
            self.iteration, self.left = iteration, iter(episodes)
            self.returns.append(np.mean([it.returns for it in episodes]))
        return self.left


def cartpole(study):
    """The server, the agents, the noise and secure aggregation are the product's own."""
    agents, _, secure = study.partition("-")
    run, *_ = seeded(CARTPOLE, epsilon=1, agents=int(agents), secure=bool(secure))
    federation = Federation([lambda: gym.make(CARTPOLE)], run)
    collector, outcomes, scores = Together(run.agents * run.episodes), [], []
    for client in federation.clients:
        client.agent.collector = collector
    with threadpool_limits(1):
        while len(outcomes) < run.iterations:
            outcomes += federation.iterate(EVAL_EVERY)
            behaviour = federation.spec.behaviour(federation.server.shared)
            scores.append(np.mean([it.returns for it in played(behaviour, 20, explore=False)]))
    logged = [it.mean_return for it in outcomes if it.mean_return is not None]
    row = {"agents": run.agents, "secure": run.secure}
    row |= {"steps": sum(not it.step.skipped for it in outcomes), "last": round(scores[-1])}
    training = np.reshape(collector.returns, (-1, EVAL_EVERY)).mean(axis=1)
    for name, curve in (("evaluation", scores), ("training", training)):
        row[f"{name}_fall"] = round(max(np.maximum.accumulate(curve) - curve))
    row |= {"logged_min": round(min(logged)), "logged_max": round(max(logged))}
    row |= {"evaluations": listed(np.round(scores)), "training": listed(training.round())}
    merge_table("privacy-cartpole", [row], key=("agents", "secure"))


def pendulum(env="InvertedPendulum-v5"):
    settings = {"algo": "fednpg-lean", "secure": True, "episodes": 16, "iterations": 30}
    for epsilon in (1, 2, 4):
        runs = seeded(env, epsilon=epsilon, **settings)
        carry_out({env: runs})
        scores = [fednpg.evaluate(folder(run), episodes=20).return_mean for run in runs]
        episodes = runs[0].agents * runs[0].episodes * runs[0].iterations
        row = {"env": env, "epsilon": epsilon, "episodes": episodes}
        row |= {"return": round(mean(scores)), "seeds": listed(scores)}
        merge_table("privacy", [row], key=("env", "epsilon"))


if __name__ == "__main__":
    for study in sys.argv[1:] or [*FEDERATIONS, "pendulum"]:
        if study == "pendulum":
            pendulum()
        else:
            cartpole(study)
