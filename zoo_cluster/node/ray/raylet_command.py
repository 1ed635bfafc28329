"""Reads the command line that Ray makes for a raylet, and those of the agents within it."""

import shlex


def flags_of(command: list[str]) -> dict[str, str]:
    """Returns the values of the words that have the form --name=value."""
    return dict(word.split("=", 1) for word in command if word.startswith("--") and "=" in word)


def split_command(command: str) -> list[str]:
    """Reverses list2cmdline, which knows only double quotes."""
    lexer = shlex.shlex(command, posix=True)
    lexer.quotes = '"'
    lexer.commenters = ""
    lexer.whitespace_split = True
    return list(lexer)


def dashboard_agent_command(raylet_flags: dict[str, str]) -> list[str]:
    return split_command(raylet_flags["--dashboard_agent_command"])
