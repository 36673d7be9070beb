"""A command's flags come from the signature and the docstring of its function."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
import typer

from fednpg.cli import COMMANDS, application
from fednpg.cli.flags import Flag, flags_of


def bake(
    tin: str | Path,
    *,
    oven_heat: float = 180,
    fillings: str | Sequence[str] = (),
    glaze: bool = False,
    tiers: int | None = None,
    taster: object = None,
) -> None:
    """Bake a cake.

    Args:
        tin: Where it goes.
        oven_heat: In degrees, which
            `glaze` lowers.
        fillings: What goes in.
        glaze, tiers: For the looks.
    """


def parsed(*arguments):
    """Give the command's help for each flag, and the arguments with which it was called."""
    calls = []

    @flags_of(bake, without=["taster"], tin=Flag(positional=True))
    def command(**values):
        calls.append(values)

    app = typer.Typer(add_completion=False)
    app.command()(command)
    app(list(arguments), standalone_mode=False)
    return {flag.opts[0]: flag.help for flag in typer.main.get_command(app).params}, calls[0]


def test_a_parameter_gives_its_flag_a_type_and_a_default():
    assert parsed("round")[1] == {"tin": Path("round"), "oven_heat": 180, "glaze": False}
    typed = "round", "--oven-heat=0.5", "--fillings=jam", "--fillings=1", "--glaze", "--tiers=0"
    assert parsed(*typed)[1] == {
        "tin": Path("round"),
        "oven_heat": 0.5,
        "fillings": ["jam", "1"],
        "glaze": True,
        "tiers": 0,
    }


def test_the_docstring_gives_a_flag_its_help():
    assert parsed("round")[0] == {
        "tin": "Where it goes.",
        "--oven-heat": "In degrees, which --glaze lowers.",
        "--fillings": "What goes in. May be repeated.",
        "--glaze": "For the looks.",
        "--tiers": "For the looks.",
    }


def test_a_flag_for_a_parameter_that_is_gone_is_an_error():
    with pytest.raises(TypeError, match="bake has no parameter pan"):
        flags_of(bake, pan=Flag(positional=True))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help(name):
    command = typer.main.get_command(application([name])).commands[name]
    texts = {
        flag.name: (flag.help or "").removesuffix("May be repeated.") for flag in command.params
    }
    assert [flag for flag, text in texts.items() if not text.strip()] == []


@pytest.mark.parametrize(("arguments", "unneeded"), [([], "numpy"), (["join"], "jax")])
def test_reading_the_flags_imports_no_more_than_it_needs(arguments, unneeded):
    """`join` sets the variables that JAX reads as it is imported, so that must come later."""
    program = (
        f"import sys, fednpg.cli; fednpg.cli.application({arguments}); "
        f"sys.exit({unneeded!r} in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_reading_a_studys_flags_imports_no_library_for_plots_or_statistics():
    program = (
        "import sys, fednpg.cli\n"
        "for command in ('compare', 'report', 'reproduce', 'sweep'):\n"
        "    fednpg.cli.application([command])\n"
        "assert not {'matplotlib', 'scipy.stats'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
