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


class States(NamedTuple):
    """Each leaf has a row for each sub-environment."""

    state: object
    observation: Traced  # flattened, with its history
    time: jax.Array  # in the episode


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
        leaves = jax.tree.leaves(self._states)
        states = {str(index): _storable(leaf) for index, leaf in enumerate(leaves)}
        return {"totals": self._totals, "states": states}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        if not saved:
            return
        examples, structure = jax.tree.flatten(self._start(self._keys(np.random.default_rng(0))))
        arrays = [saved["states"].get(str(index)) for index in range(len(saved["states"]))]
        forms = [(array.shape, array.dtype) for array in map(_storable, examples)]
        if [(array.shape, array.dtype) for array in arrays] != forms:
            yield "the environment's state has changed its form, so new episodes start"
            return
        self._states = jax.tree.unflatten(structure, map(_restored, arrays, examples))
        self._totals = saved["totals"]

    def _reset(self, random: np.random.Generator, staggered: bool) -> Array:
        early = head_starts(self.width, self._time_limit if staggered else None)
        self._states = self._start(self._keys(random))._replace(time=early.astype(np.int32))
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
            self._spaces.legal(columns["legal"], rows)  # which refuses a mask that allows nothing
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
        )


def _storable(leaf: jax.Array) -> Array:
    """A file holds only NumPy's real types, so a key is its data and any other type its bytes."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf))
    array = np.asarray(leaf, order="C")
    plain = array.dtype.type.__module__ == "numpy" and array.dtype.kind != "c"
    return array if plain else array[..., None].view(np.uint8)


def _restored(array: Array, like: jax.Array) -> jax.Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(array)
        keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
        return keys
    return jnp.asarray(array.view(like.dtype).reshape(like.shape))


def _widened(features: Features, rows: Array) -> Array:
    """A compiled row has float32 numbers behind its pixels, and a batch's float64."""
    numbers = rows[..., features.pixels :].view(np.float32).astype(float)
    return np.concatenate([rows[..., : features.pixels], numbers.view(np.uint8)], axis=-1)


class _Rollout:
    def __init__(
        self, env: FuncEnv, spaces: Spaces, limit: int | None, measured: Measured, history: int
    ) -> None:
        self._env, self._spaces, self._limit, self._measured = env, spaces, limit, measured
        self._history = History.of(spaces, history)

    def start(self, keys: jax.Array) -> States:
        return jax.vmap(self._reset)(keys)

    def run(
        self,
        network: PolicyNetwork,
        parameters: Array,
        normaliser: Traced,
        states: States,
        *draws: Array,
    ) -> tuple[States, Traced]:
        """`draws` are, for each step, the policy's noise and the keys of a step and a reset."""
        weights, features = network.unflatten(parameters), network.features

        def advance(states: States, drawn: Traced) -> tuple[States, Traced]:
            noise, keys = drawn
            rows, count = _packed(features, states.observation), len(noise)
            outputs = network.apply(weights, _normalised(features, rows, *normaliser), jnp) + noise
            legal = jnp.empty((count, 0), bool)
            if self._spaces.masked:
                legal = jax.vmap(self._env.action_masks)(states.state).reshape(count, -1) != 0
                allowed = jnp.pad(legal, [(0, 0), (network.draws, 0)], constant_values=True)
                outputs = jnp.where(allowed, outputs, -jnp.inf)
            picks = [outputs[:, span].argmax(axis=1) for span in network.spans]
            choices = jnp.column_stack([outputs[:, : network.draws], *picks]).astype("f")
            moved, rewards, terminated, found = jax.vmap(self._step)(states, choices, keys[0])
            over = terminated | (moved.time >= (self._limit or jnp.inf))

            def reset() -> object:
                pairs = self.start(keys[1]), moved
                return jax.tree.map(partial(_where, over), *pairs)

            results = {  # by the names of the fields of `Transitions`
                "observations": rows,
                "legal": legal,
                "choices": choices,
                "rewards": rewards,
                "following": _packed(features, moved.observation),
                "terminated": terminated,
                "over": over,
                "measures": found,
            }
            return jax.lax.cond(over.any(), reset, lambda: moved), results

        return jax.lax.scan(advance, states, draws)

    def _reset(self, key: jax.Array) -> States:
        """In the types that a step gives, since a compiled loop's may not change."""
        state = self._env.initial(key)
        one = States(state, self._row(self._env.observation(state, key)), jnp.int32(0))
        choice = jnp.zeros(len(self._spaces.action_map.centre))
        moved = jax.eval_shape(self._step, one, choice, key)[0]
        if trees.flattened(moved)[1] != trees.flattened(one)[1]:
            raise InputError("a FuncEnv's transition must give a state of the form that it got")
        return jax.tree.map(lambda it, like: jnp.asarray(it, like.dtype), one, moved)  # type: ignore[no-any-return]

    def _step(self, one: States, choice: Traced, key: jax.Array) -> Traced:
        """Like Gymnasium, it gives one key to all the functions."""
        env, mapping = self._env, self._spaces.action_map
        bounds = (np.clip(it, -3e38, 3e38) for it in (mapping.low, mapping.high))
        numbers = jnp.clip(mapping.centre + mapping.scale * choice, *bounds)
        parts = (
            (numbers[span] if part.dtype.kind == "f" else jnp.round(numbers[span]))
            .reshape(part.shape)
            .astype(jax.dtypes.canonicalize_dtype(part.dtype))
            for _, part, span in self._spaces.action_parts
        )
        action = assembled(self._spaces.action, parts)
        state = env.transition(one.state, action, key)
        info = env.transition_info(one.state, action, state)
        past = self._history.state(one.observation, choice, jnp)
        return (
            States(state, self._row(env.observation(state, key), past), one.time + 1),
            jnp.asarray(env.reward(one.state, action, state, key), "f").reshape(()),
            jnp.asarray(env.terminal(state, key), bool).reshape(()),
            jnp.array([jnp.reshape(info.get(it, jnp.nan), ()) for it in self._measured], "f"),
        )

    def _row(self, observation: Sample, past: Array | None = None) -> Array:
        columns = []
        for path, space in leaves(self._spaces.observation):
            values = jnp.ravel(jnp.asarray(part_at(path, observation)))
            if isinstance(space, Discrete | MultiDiscrete):
                for value, count, first in zip(values, *categories(space), strict=True):
                    columns.append(value == first + np.arange(count))
            else:
                columns.append(values)
        flat: Traced = jnp.concatenate([it.astype("f") for it in columns])
        return self._history.rows(flat, past, xp=jnp)


def _where(over: jax.Array, fresh: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(over.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)


def _packed(features: Features, flat: jax.Array) -> Traced:
    if not features.pixels:
        return flat
    pixels = [flat[:, slice(*it.span)].astype(np.uint8) for it in features.parts if it.top]
    numbers = [flat[:, slice(*it.span)].view(np.uint8) for it in features.parts if not it.top]
    return jnp.hstack([*pixels, *numbers])


def _normalised(features: Features, rows: Array, mean: Array, scale: Array, clip: Array) -> Traced:
    """As `Features.normalised`."""
    if not features.pixels:
        return jnp.clip((rows - mean) / scale, -clip, clip)
    count = (rows.shape[1] - features.pixels) // 4
    packed = rows[:, features.pixels :].reshape(len(rows), count, 4)
    numbers = jax.lax.bitcast_convert_type(packed, np.float32)
    channels = jnp.tile(jnp.r_[mean[count:], 1 / scale[count:]], (len(rows), 1))
    rest = jnp.hstack([jnp.clip((numbers - mean[:count]) / scale[:count], -clip, clip), channels])
    return jnp.hstack([rows[:, : features.pixels], rest.view(np.uint8)])
