"""The user's own controller, in any form that `--demos`, `--fallback` and `--baseline` take.

It is a function from an observation to an action, or an object with a method `predict`, as
Stable-Baselines3's models have, or a class of either kind that takes no arguments. It may give
`(action, state)`. If it has a method `reset`, that is called before each episode.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from fednpg.errors import InputError
from fednpg.importing import is_controller
from fednpg.policy.spaces import Sample, Spaces, leaves, part_at


class Controller:
    """The user's controller behind one method, `act`. It keeps the state between steps."""

    def __init__(self, given: Any, spaces: Spaces) -> None:
        if isinstance(given, type):
            given = given()
        self._spaces = spaces
        self._function: Callable[..., Any] = getattr(given, "predict", given)
        self._reset = _reset_of(given)
        self._arguments = set[str]()
        with suppress(ValueError):  # a compiled extension's function has no signature
            # The first parameter is the observation's, even if it is called `state`.
            self._arguments = set(list(inspect.signature(self._function).parameters)[1:])
        self._state: object = None  # what the controller gave beside its last action

    def act(self, observation: Sample, masks: Sample, starting: bool) -> Sample:
        """Return the action for an observation, which is an episode's first if `starting`.

        The controller gets a copy of the observation, which it is free to change.
        """
        if starting:
            self._state = None
            if self._reset:
                self._reset()
        offered: dict[str, object] = {
            "state": self._state,
            "episode_start": np.array([starting]),
            "deterministic": True,
        }
        if masks is not None:
            offered["action_masks"] = masks
        taken = {name: value for name, value in offered.items() if name in self._arguments}
        action = self._function(deepcopy(observation), **taken)
        if isinstance(action, tuple) and len(action) == 2 and not self._is_action(action):
            action, self._state = action
        return action

    def _is_action(self, given: Sample) -> bool:
        """Tell whether this has as many numbers in each part as an action has."""
        for path, leaf in leaves(self._spaces.action):
            try:
                part = np.asarray(part_at(path, given))
            except (LookupError, TypeError, ValueError):
                return False
            if part.dtype.kind not in "biuf" or part.size != math.prod(leaf.shape):
                return False
        return True


def checked_controller(name: str, found: object) -> object:
    """Return what was found under a name, or raise `InputError` if that is no controller."""
    if not is_controller(found):
        raise InputError(f"{name} names no controller; write one as module:function")
    return found


def _reset_of(given: object) -> Callable[[], object] | None:
    """Find a method `reset` of the controller, or of the object whose method it is."""
    function = getattr(given, "func", given)  # a partial has its function there
    for owner in (given, function, getattr(function, "__self__", None)):
        reset = getattr(owner, "reset", None)
        if callable(reset):
            return reset  # type: ignore[no-any-return]
    return None
