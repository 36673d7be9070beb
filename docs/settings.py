"""Print the reference of the settings. `make settings` writes it to docs/settings.md."""

from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.cli.options import WITHOUT_FLAG, default_text
from fednpg.config import Settings

SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def row(name, field):
    bounds = [
        f"{sign} {getattr(rule, key):,}"
        for rule in field.metadata
        for key, sign in SIGNS.items()
        if hasattr(rule, key)
    ]
    defaults = ["" if name in WITHOUT_FLAG else default_text(field.default)]
    for algo, kind in ALGORITHMS.items():
        if name in kind.defaults:
            defaults.append(f"{default_text(kind.defaults[name])} with `{algo}`")
    default = "; ".join(filter(None, defaults))
    return f"| `{name}` | {default} | {', '.join(bounds)} | {field.description} |"


print("""\
# Settings

Each is a key of a config file and an argument of `fednpg.train`. As a flag it has hyphens:
`--gae-lambda 0.9`, `--hidden 64,64`, `--no-line-search`. On the command line `env` is the first
argument, `env_args` is `--env-arg KEY=VALUE`, and `eval_env_args` is `--eval-env-arg`. These,
`--wrapper` and `--info` may be repeated, and `agent_env_args` needs a config file.

`make settings` writes this page from [`config.py`](../src/fednpg/config.py) and the algorithms.

| Setting | Default | Range | Meaning |
| --- | --- | --- | --- |""")
for name, field in Settings.user_fields().items():
    print(row(name, field))

print("""
## The algorithms' own

One that the run's algorithm does not have is named at the start, and has no effect.

| Algorithm | Setting | Default | Range | Meaning |
| --- | --- | --- | --- | --- |""")
for algo, kind in ALGORITHMS.items():
    for name, field in kind.Options.model_fields.items():
        print(f"| `{algo}` {row(name, field)}")
