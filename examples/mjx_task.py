"""A pole on a cart in MJX, as a `FuncEnv`, which fednpg compiles with the policy.

fednpg train mjx_task:Balance --agents 2 --envs 16 --iterations 5
"""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box
from mujoco import mjx

MODEL = """
<mujoco>
  <option timestep="0.02"><flag contact="disable"/></option>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0"/>
      <geom type="box" size="0.1 0.1 0.05" mass="1"/>
      <body>
        <joint axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 1" size="0.02" mass="0.1"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="10"/></actuator>
</mujoco>
"""


class Balance(FuncEnv):
    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 200

    def __init__(self):
        super().__init__()
        self.model = mjx.put_model(mujoco.MjModel.from_xml_string(MODEL))

    def initial(self, rng, params=None):
        """The state is the positions and velocities, from which MJX works out the rest."""
        return jax.random.uniform(rng, (4,), minval=-0.05, maxval=0.05)

    def transition(self, state, action, rng, params=None):
        data = mjx.make_data(self.model).replace(qpos=state[:2], qvel=state[2:], ctrl=action)
        data = mjx.step(self.model, data)
        return jnp.concatenate([data.qpos, data.qvel])

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return 1.0

    def terminal(self, state, rng, params=None):
        return (jnp.abs(state[0]) > 2) | (jnp.abs(state[1]) > 0.2)
