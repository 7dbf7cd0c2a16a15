"""The commands that messages advise. Each is built here, so that it works when it is pasted."""

import shlex
from collections.abc import Sequence
from contextvars import ContextVar

_UNKNOWN = ("--agent", "AGENT", "--home", "HOME")
"""For a Ray worker, which knows no agent. Without them, a command would reach the default one."""
_options_in_use: ContextVar[Sequence[str]] = ContextVar("options_in_use", default=_UNKNOWN)


def use_options(options: Sequence[str]) -> None:
    """Give these `--home` and `--agent` options to the commands that this thread advises."""
    _options_in_use.set(options)


def cfr_command(*words: object, agent: str | None = None) -> str:
    """Return a command for the agent in use, or for another `agent` of the same home.

    A server's threads have no agent in use, so they call `Home.command`.
    """
    options = [*_options_in_use.get()]
    if agent:
        options[:2] = ["--agent", agent]
    return spell_command(*words, *options)


def spell_command(*words: object) -> str:
    """Return a command with exactly these words, quoted for a shell."""
    return shlex.join(["cfr", *map(str, words)])
