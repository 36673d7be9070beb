"""The commands, each a thin call of a public function. Only the one that is run is imported."""

from collections.abc import Sequence
from importlib import import_module

import typer

COMMANDS = {
    "train": "Train one policy with a federation of agents.",
    "resume": "Carry a run on from its last checkpoint. What no flag changes stays as it was.",
    "evaluate": "Run a policy for some episodes, and report their returns and lengths.",
    "export": "Export a policy, with its normaliser and action bounds.",
    "sweep": "Run a grid of settings and seeds. Run it again to carry on after an interruption.",
    "compare": "Give each agent's return alone, federated, and federated and then tuned alone.",
    "reproduce": "Run the paper's experiments and draw its figures. Run it again to carry on.",
    "report": "Compare runs in one page, with figures as PDF, SVG and PNG, and their data as CSV.",
    "certs": "Write certificates for a server and its sites, add sites, or revoke them.",
    "serve": "Be the server of a federation of sites. It needs no environment.",
    "join": "Take part in a federation as one site. It ends by listing what it sent.",
}
_TRAINING = ("train", "serve", "compare")  # they have a flag for each of an algorithm's settings


def application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        help="Federated reinforcement learning with natural policy gradients.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, text in COMMANDS.items():
        command = _listed
        if name == next((it for it in arguments if it != "--"), None):
            command = getattr(import_module(f"fednpg.cli.{name}"), name)
            if name in _TRAINING:
                from fednpg.cli.options import with_algorithm_flags

                command = with_algorithm_flags(command, arguments)
        app.command(name, help=text)(command)
    return app


def _listed() -> None:
    """It stands in the list of commands for one that is not being run."""
