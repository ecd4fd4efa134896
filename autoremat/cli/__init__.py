"""The command line. A command imports torch only once its arguments are checked."""

from autoremat.cli.commands import app


def main() -> None:
    app(prog_name="autoremat")
