"""The command line. Nothing numerical is imported until a command runs."""

from flexlogit.cli.commands import main

__all__ = ["main"]
