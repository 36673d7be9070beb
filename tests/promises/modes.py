"""The modes, the pairs of them that are refused, and rows that cover every other pair."""

from itertools import combinations, product

from promises import harness, tasks

# Each mode is what it adds to the arguments of `fednpg.train`. Two keys are the table's own:
# "task" has arguments of `tasks.Dials`, and "patch" is a function of the harness.
AXES = {
    "aggregation": {
        "plain": {},
        "secure": {"secure": True},
        "private": {
            "epsilon": 50,
            "episodes": 7,
            "agents": 6,
            "task": {"limit": 8},
            "patch": harness.seed_the_entropy,
        },
        "robust": {"robust": True},
    },
    "collector": {
        "single": {"env": tasks.single},
        "vector": {"env": tasks.vector, "envs": 4},
        "compiled": {"env": tasks.compiled, "envs": 4, "patch": harness.compile_once},
        "own_loop": {"env": tasks.single, "patch": harness.step_in_own_loops},
        "world": {"env": tasks.world},
    },
    "network": {
        "mlp": {},
        "cnn": {"network": "cnn", "task": {"picture": True}},
        "own_network": {"network": "promises.tasks:OwnNetwork"},
    },
    "critic": {
        "shared_critic": {"critic": "shared"},
        "own_critic": {"critic": "own", "critic_memory": 64},
    },
    "history": {
        "no_history": {},
        "history": {"history": 1},
    },
    "participation": {
        "all_drawn": {},
        "some_drawn": {"participation": 0.8},
    },
    "start": {
        "from_scratch": {},
        "demos": {"demos": tasks.poor_rule, "log_std": -0.5, "patch": harness.clone_briefly},
    },
    "pace": {
        "lockstep": {},
        "own_pace": {"own_pace": True, "patch": harness.keep_own_paces},
    },
    "policy": {
        "one_policy": {},
        "personal": {"personal": True},
    },
    "discount": {
        "default_gamma": {},
        "short_horizon": {"gamma": 0.5},
    },
    "experience": {
        "on_policy": {},
        "replay": {"replay": True, "replay_updates": 32, "critic_hidden": (32, 32)},
        "local_steps": {"local_steps": 2},
    },
    "safeguard": {
        "unguarded": {"fallback": "none"},
        "limit": {"fallback": "none", "limit": {"wear": 100}, "task": {"wears": True}},
        "overrides": {"fallback": "none", "task": {"interlock": True}},
        "fallback": {"fallback": tasks.wild_rule},
    },
}
# Modes of one axis exclude each other, but for these, of which a user can ask for several.
COMBINABLE = ("secure", "private", "robust")
UNSEEDED = {
    "private",
    "own_loop",
    "own_pace",
}  # their episodes follow no seed, so no two runs are alike
# Each has some words of its message.
REFUSED = {
    ("secure", "robust"): "--robust",
    ("private", "robust"): "--robust",
    ("private", "shared_critic"): "critic",
    ("private", "own_critic"): "critic",
    ("private", "cnn"): "fednpg-lean",
    ("private", "own_network"): "fednpg-lean",
    ("cnn", "history"): "--history takes no pictures",
    ("private", "demos"): "--demos",
    ("private", "own_pace"): "lockstep",
    ("robust", "own_pace"): "lockstep",
    ("private", "personal"): "--personal",
    ("private", "world"): "--epsilon",
    ("world", "demos"): "controller",
    ("world", "own_pace"): "one clock",
    ("private", "replay"): "--replay",
    ("cnn", "replay"): "--replay takes no pictures",
    ("private", "local_steps"): "--local-steps",
    ("world", "local_steps"): "--local-steps",
    ("own_pace", "local_steps"): "lockstep",
    ("personal", "local_steps"): "--local-steps",
    ("private", "limit"): "--limit",
    ("private", "fallback"): "a fallback",
    ("vector", "fallback"): "one plant",
    ("compiled", "fallback"): "one plant",
    ("world", "fallback"): "no fallback",
}
COMMON = {"env": tasks.single, "agents": 5, "steps": 64}
COMMON |= {"delta": 0.05, "delta_halflife": 4}  # so that a run's last steps are short

MODES = {name: mode for axis in AXES.values() for name, mode in axis.items()}
PAIRS = [
    *combinations(COMBINABLE, 2),
    *(pair for two in combinations(AXES.values(), 2) for pair in product(*two)),
]


def _filled(row, left):
    """From each other axis, the mode that goes with the row and covers most of what is left."""
    for axis in AXES.values():
        allowed = [it for it in axis if not any({it, one} in _REFUSED for one in row)]
        if allowed and not axis.keys() & row:
            row = (*row, max(allowed, key=lambda it: sum({it, one} in left for one in row)))
    return tuple(sorted(row, key=list(MODES).index))


def _covering():
    """Each pair that no row has yet starts one."""
    left = [set(pair) for pair in PAIRS if pair not in REFUSED]
    while left:
        yield (row := _filled(tuple(left[0]), left))
        left = [pair for pair in left if not pair <= set(row)]


_REFUSED = list(map(set, REFUSED))
ROWS = list(_covering())


def _with_each_mode():
    left = set(MODES)
    while left:
        yield (row := max(ROWS, key=lambda it: len(left & set(it))))
        left -= set(row)


QUICK_ROWS = list(_with_each_mode())  # the rest are slow tests
