"""`facemill COMMAND`. A command's module is imported only when it is asked for."""

import importlib

import click

from facemill.commands.common import run_command

COMMANDS = {
    "train": "facemill.train",
    "launch": "facemill.commands.launch",
    "verify": "facemill.evaluation.verification",
    "ijb": "facemill.evaluation.ijb",
    **{
        name: f"facemill.commands.{name}"
        for name in ("identify", "embed", "export", "clean", "pack", "pairs", "inspect", "doctor")
    },
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(COMMANDS[name]).command if name in COMMANDS else None


@click.group(cls=Commands)
@click.version_option(package_name="facemill")
def facemill() -> None:
    """Train, verify and export face-recognition models."""


def main() -> None:
    run_command(facemill)
