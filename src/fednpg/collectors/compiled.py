"""An environment in JAX: the whole rollout, with the policy, is one compiled call.

The environment is a `FuncEnv` of Gymnasium's, which has no reset or time limit of its own.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from fednpg import trees
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour, Streams
from fednpg.collectors.driver import Driver
from fednpg.collectors.steps import Transitions
from fednpg.envs.groups import head_starts
from fednpg.envs.interface import Measured
from fednpg.envs.naming import FuncEnv
from fednpg.errors import InputError
from fednpg.policy.features import Features
from fednpg.policy.history import History
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Sample, Spaces, assembled, categories, leaves, part_at

Traced: TypeAlias = Any  # a tree of arrays: NumPy's outside a compiled call, and JAX's in it

_FLOAT32_BOUND = 3e38  # An action's bounds are clipped to this, so that they fit in a float32.


class States(NamedTuple):
    """Where the environments are. Each leaf has a row for each, except under `vmap`."""

    state: object  # the `FuncEnv`'s own
    observation: Traced  # flattened, with its history
    time: jax.Array  # the steps that the episode has had


class _Step(NamedTuple):
    """What a step has led to, before any reset."""

    states: States
    reward: jax.Array
    terminated: jax.Array
    measures: jax.Array  # the logged entries of its `info`


class CompiledDriver(Driver):
    """A driver whose whole run is one compiled call. It saves the environments' states as such."""

    def __init__(
        self,
        functions: FuncEnv,
        spaces: Spaces,
        width: int,
        time_limit: int | None,
        measured: Measured,
        history: int,
    ) -> None:
        super().__init__(width)
        self._spaces = spaces
        self._time_limit = time_limit
        self._states: States | None = None
        rollout = _Rollout(functions, spaces, time_limit, measured, history)
        self._start = jax.jit(rollout.start)
        self._roll = jax.jit(rollout.run, static_argnums=0)

    def save(self) -> Saved:
        if self._totals is None:
            return {}
        arrays = map(_storable, jax.tree.leaves(self._states))
        states = {str(index): array for index, array in enumerate(arrays)}
        return {"totals": self._totals, "states": states}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        if not saved:
            return
        any_states = self._start(self._keys(np.random.default_rng(0)))
        examples, structure = jax.tree.flatten(any_states)
        arrays = [saved["states"].get(str(index)) for index in range(len(saved["states"]))]
        forms = [(array.shape, array.dtype) for array in map(_storable, examples)]
        if [(array.shape, array.dtype) for array in arrays] != forms:
            yield "the environment's state has changed its form, so new episodes start"
            return
        self._states = jax.tree.unflatten(structure, map(_restored, arrays, examples))
        self._totals = saved["totals"]

    def _reset(self, random: np.random.Generator, staggered: bool) -> Array:
        early = head_starts(self.width, self._time_limit if staggered else None)
        states = self._start(self._keys(random))
        self._states = states._replace(time=early.astype(np.int32))
        return early

    def _keys(self, random: np.random.Generator, *shape: int) -> Array:
        """Draw JAX's keys here, because splitting keys is slow in a compiled loop."""
        return random.integers(2**32, size=(*shape, self.width, 2), dtype=np.uint32)

    def _advance(
        self, policies: Sequence[Behaviour], count: int, streams: Streams, one_episode: bool
    ) -> Transitions:
        (behaviour,) = policies
        network = behaviour.network
        rows = count * self.width
        noise = network.noise(behaviour.parameters, rows, streams.actions)
        self._states, results = self._roll(
            network,
            behaviour.parameters,
            tuple(np.asarray(part, np.float32) for part in behaviour.normaliser),
            self._states,
            noise.reshape(count, self.width, -1),
            self._keys(streams.episodes, count, 2),
        )
        columns = {
            name: np.asarray(column).reshape(rows, *column.shape[2:])
            for name, column in results.items()
        }
        if self._spaces.masked:
            self._spaces.legal(columns["legal"], rows)  # This raises if a mask allows nothing.
        if network.features.pixels:
            for name in ("observations", "following"):
                columns[name] = _widened(network.features, columns[name])
        else:
            columns["observations"] = columns["observations"].astype(float)
        return Transitions(
            **columns,
            width=self.width,
            real=np.ones(rows, bool),
            finished=columns["over"],
            returns=np.full(rows, np.nan),
            episode_costs=np.zeros((rows, 0)),
            policy_took_part=np.ones(rows, bool),
        )


def _storable(leaf: jax.Array) -> Array:
    """Convert a leaf to one of NumPy's real types, which are all that a file can hold.

    A random key becomes its data. Any other type, such as bfloat16, becomes its bytes.
    """
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf))
    array = np.asarray(leaf, order="C")
    is_plain = array.dtype.type.__module__ == "numpy" and array.dtype.kind != "c"
    return array if is_plain else array[..., None].view(np.uint8)


def _restored(array: Array, like: jax.Array) -> jax.Array:
    """Undo `_storable`, for a leaf with the type and shape of `like`."""
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(array)
        keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
        return keys
    return jnp.asarray(array.view(like.dtype).reshape(like.shape))


def _widened(features: Features, rows: Array) -> Array:
    """Turn the float32 numbers behind each row's pixels into float64, as a batch has them."""
    numbers = rows[..., features.pixels :].view(np.float32).astype(float)
    return np.concatenate([rows[..., : features.pixels], numbers.view(np.uint8)], axis=-1)


class _Rollout:
    """The two pure functions that JAX compiles, `start` and `run`.

    `_reset` and `_step` are written for one environment, and `vmap` maps them over all.
    """

    def __init__(
        self,
        env: FuncEnv,
        spaces: Spaces,
        time_limit: int | None,
        measured: Measured,
        history: int,
    ) -> None:
        self._env = env
        self._spaces = spaces
        self._time_limit = time_limit
        self._measured = measured
        self._history = History.of(spaces, history)

    def start(self, keys: jax.Array) -> States:
        """Begin an episode for each key."""
        return jax.vmap(self._reset)(keys)

    def run(
        self,
        network: PolicyNetwork,
        parameters: Array,
        normaliser: Traced,
        states: States,
        noise: Array,
        keys: Array,
    ) -> tuple[States, Traced]:
        """Take steps in all environments, and reset each as its episode ends.

        `noise` and `keys` have a row for each step. That holds the policy's noise, and each
        environment's keys for the step and for a reset after it.

        Returns the last states, and the steps' columns under their names in `Transitions`.
        """
        weights = network.unflatten(parameters)
        features = network.features

        def advance(states: States, drawn: Traced) -> tuple[States, Traced]:
            step_noise, (step_keys, reset_keys) = drawn
            rows = _packed(features, states.observation)
            inputs = _normalised(features, rows, *normaliser)
            outputs = network.apply(weights, inputs, jnp) + step_noise
            legal = self._legal(states)
            choices = _choose(network, outputs, legal)
            step = jax.vmap(self._step)(states, choices, step_keys)
            over = step.terminated | (step.states.time >= (self._time_limit or jnp.inf))

            def reset_those_over() -> object:
                return jax.tree.map(partial(_where, over), self.start(reset_keys), step.states)

            columns = {
                "observations": rows,
                "legal": legal,
                "choices": choices,
                "rewards": step.reward,
                "following": _packed(features, step.states.observation),
                "terminated": step.terminated,
                "over": over,
                "measures": step.measures,
            }
            return jax.lax.cond(over.any(), reset_those_over, lambda: step.states), columns

        return jax.lax.scan(advance, states, (noise, keys))

    def _legal(self, states: States) -> jax.Array:
        """Return all the environments' action masks, with no columns if the task has none."""
        width = len(states.time)
        if not self._spaces.masked:
            return jnp.empty((width, 0), bool)
        masks: jax.Array = jax.vmap(self._env.action_masks)(states.state)
        return masks.reshape(width, -1) != 0

    def _reset(self, key: jax.Array) -> States:
        """Begin an episode, in the dtypes that a step gives: a compiled loop's may not change."""
        state = self._env.initial(key)
        observation = self._row(self._env.observation(state, key))
        first = States(state=state, observation=observation, time=jnp.int32(0))

        any_choice = jnp.zeros(len(self._spaces.action_map.centre))
        later = jax.eval_shape(self._step, first, any_choice, key).states
        _, first_structure = trees.flattened(first)
        _, later_structure = trees.flattened(later)
        if later_structure != first_structure:
            raise InputError("a FuncEnv's transition must give a state of the form that it got")
        cast: States = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), first, later)
        return cast

    def _step(self, before: States, choice: Traced, key: jax.Array) -> _Step:
        """Take one step. As in Gymnasium, all of the environment's functions get the same key."""
        env = self._env
        action = self._action(choice)
        state = env.transition(before.state, action, key)
        info = env.transition_info(before.state, action, state)
        past = self._history.state(before.observation, choice, jnp)
        observation = self._row(env.observation(state, key), past)
        reward = env.reward(before.state, action, state, key)
        terminated = env.terminal(state, key)
        measures = [jnp.reshape(info.get(name, jnp.nan), ()) for name in self._measured]
        return _Step(
            states=States(state=state, observation=observation, time=before.time + 1),
            reward=jnp.asarray(reward, np.float32).reshape(()),
            terminated=jnp.asarray(terminated, bool).reshape(()),
            measures=jnp.array(measures, np.float32),
        )

    def _action(self, choice: Traced) -> Sample:
        """Turn a choice into an action, as `ActionMap` and `Spaces.as_action` do in NumPy."""
        mapping = self._spaces.action_map
        low, high = np.clip([mapping.low, mapping.high], -_FLOAT32_BOUND, _FLOAT32_BOUND)
        numbers = jnp.clip(mapping.centre + mapping.scale * choice, low, high)
        parts = []
        for _, leaf, span in self._spaces.action_parts:
            values = numbers[span] if leaf.dtype.kind == "f" else jnp.round(numbers[span])
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            parts.append(values.reshape(leaf.shape).astype(dtype))
        return assembled(self._spaces.action, iter(parts))

    def _row(self, observation: Sample, past: Array | None = None) -> Array:
        """Flatten an observation, as `Spaces.flatten` does in NumPy, and add its history."""
        columns = []
        for path, leaf in leaves(self._spaces.observation):
            values = jnp.ravel(jnp.asarray(part_at(path, observation)))
            if isinstance(leaf, Discrete | MultiDiscrete):
                for value, count, first in zip(values, *categories(leaf), strict=True):
                    columns.append(value == first + np.arange(count))
            else:
                columns.append(values)
        flat: Traced = jnp.concatenate([column.astype(np.float32) for column in columns])
        return self._history.rows(flat, past, xp=jnp)


def _choose(network: PolicyNetwork, outputs: Traced, legal: jax.Array) -> jax.Array:
    """Return the draws among the noisy outputs, and each group's highest legal option."""
    if legal.size:
        allowed = jnp.pad(legal, [(0, 0), (network.draws, 0)], constant_values=True)
        outputs = jnp.where(allowed, outputs, -jnp.inf)
    picks = [outputs[:, span].argmax(axis=1) for span in network.spans]
    return jnp.column_stack([outputs[:, : network.draws], *picks]).astype(np.float32)


def _where(over: jax.Array, fresh: jax.Array, old: jax.Array) -> jax.Array:
    """Take the rows of `fresh` where an episode is over, and those of `old` elsewhere."""
    other_axes = [1] * (old.ndim - 1)
    return jnp.where(over.reshape(-1, *other_axes), fresh, old)


def _packed(features: Features, flat: jax.Array) -> Traced:
    """Do as `Features.packed` does, but keep the numbers behind the pixels in float32."""
    if not features.pixels:
        return flat
    pixels = []
    numbers = []
    for part in features.parts:
        columns = flat[:, slice(*part.span)]
        if part.top:  # The part is a picture.
            pixels.append(columns.astype(np.uint8))
        else:
            numbers.append(columns.view(np.uint8))
    return jnp.hstack([*pixels, *numbers])


def _normalised(features: Features, rows: Array, mean: Array, scale: Array, clip: Array) -> Traced:
    """Do as `Features.normalised` does, for the rows that `_packed` gives."""
    if not features.pixels:
        return jnp.clip((rows - mean) / scale, -clip, clip)
    pixels = rows[:, : features.pixels]
    number_bytes = rows[:, features.pixels :]
    count = number_bytes.shape[1] // 4
    numbers = jax.lax.bitcast_convert_type(number_bytes.reshape(len(rows), count, 4), np.float32)
    numbers = jnp.clip((numbers - mean[:count]) / scale[:count], -clip, clip)
    # The pixels stay bytes. Each row carries its channels' means and gains for the network.
    channels = jnp.tile(jnp.r_[mean[count:], 1 / scale[count:]], (len(rows), 1))
    return jnp.hstack([pixels, jnp.hstack([numbers, channels]).view(np.uint8)])
