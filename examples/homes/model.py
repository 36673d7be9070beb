"""A fast model of a home's battery, in JAX, on which the homes train."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box
from meters import CAPACITY, EFFICIENCY, FEATURES, MOST_POWER, POWER, TRAINING, WEEK, Year


class State(NamedTuple):
    hour: jax.Array  # the last one that has passed
    stored: jax.Array  # kWh
    drawn: jax.Array  # by the battery in that hour, in kWh
    efficiency: jax.Array  # one way, in that hour


class Home(FuncEnv):
    """An episode is one of the weeks. The action is CityLearn's, and the reward is the saving."""

    observation_space = Box(-np.inf, np.inf, (len(FEATURES),))
    action_space = Box(-POWER / CAPACITY, POWER / CAPACITY, (1,))
    max_episode_steps = WEEK

    def __init__(self, data, home, weeks=TRAINING):
        super().__init__()
        year = Year.read(data, home)
        self.year, self.features = Year(*map(jnp.float32, year)), jnp.asarray(year.features())
        self.starts = WEEK * jnp.array(weeks)

    def initial(self, rng, params=None):
        return State(jax.random.choice(rng, self.starts), *jnp.array([0.0, 0.0, 1.0]))

    def transition(self, state, action, rng, params=None):
        most = POWER * jnp.interp(state.stored / CAPACITY, *MOST_POWER)
        # As CityLearn does, it limits a discharge by the efficiency of the hour before.
        limits = -state.stored * state.efficiency, CAPACITY - state.stored
        asked = (action[0] * CAPACITY).clip(-most, most).clip(*limits)
        efficiency = jnp.sqrt(jnp.interp(abs(asked) / POWER, *EFFICIENCY))
        gain = jnp.where(asked > 0, efficiency, 1 / efficiency)
        stored = (state.stored + asked * gain).clip(0, CAPACITY)
        return State(state.hour + 1, stored, (stored - state.stored) / gain, efficiency)

    def observation(self, state, rng, params=None):
        return jnp.append(state.stored / CAPACITY, self.features[state.hour])

    def reward(self, state, action, next_state, rng, params=None):
        return self.year.bill(next_state.hour) - self.year.bill(next_state.hour, next_state.drawn)

    def terminal(self, state, rng, params=None):
        return False
