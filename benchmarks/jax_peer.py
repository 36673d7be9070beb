"""The peer in JAX: rejax's PPO. Run as a program, it trains and prints its times as JSON.

After each update it is scored by 128 episodes with sampled actions, which is not timed.
"""

import json
import sys
import time

import gymnax
import jax
from rejax import PPO


class FiveAnswers:
    """rejax takes one flag for an episode's end, and gymnax 1.0 gives two."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def __deepcopy__(self, memo):
        return self

    def step(self, *arguments):
        *results, terminated, truncated, info = self._env.step(*arguments)
        return *results, terminated | truncated, info


def main(name, seed, updates, settings):
    env, params = gymnax.make(name)
    algo = PPO.create(
        env=FiveAnswers(env),
        env_params=params,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        **settings,
    )
    update = jax.jit(algo.train_iteration)
    state, ends, scores, scoring = jax.jit(algo.init_state)(jax.random.PRNGKey(seed)), [], [], 0.0
    score = jax.jit(lambda state: algo.eval_callback(algo, state, jax.random.PRNGKey(0))[1].mean())
    for _ in range(updates):
        state = jax.block_until_ready(update(state))
        ends.append((now := time.time()) - scoring)
        scores.append(float(score(state)))
        scoring += time.time() - now
    print(json.dumps({"ends": ends, "scores": scores}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
