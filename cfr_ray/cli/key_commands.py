"""The commands under `cfr keys`."""

from typing import Annotated

from typer import Argument, Option, Typer

from cfr_ray.agent import Agent
from cfr_ray.cli import keys_display  # noqa: F401  It adds to `display.show`.
from cfr_ray.cli.options import command
from cfr_ray.results import Result

keys = Typer(help="Add, list and remove the API keys of the agent's servers.")


@command(keys)
def add(
    agent: Agent,
    name: Annotated[str, Argument(help="What `/metrics` and the log call the key.")],
    scopes: Annotated[
        str, Option(metavar="A,B", help="Some of ask, feedback, learn and admin.")
    ] = "ask",
    domains: Annotated[
        str | None, Option(metavar="A,B", help="The only domains that it reaches. Default: all.")
    ] = None,
    rate_limit: Annotated[
        int | None, Option(metavar="N", help="The most requests a minute. Default: no limit.")
    ] = None,
    no_teacher: Annotated[
        bool, Option("--no-teacher", help="Never send its requests to a teacher.")
    ] = False,
) -> Result:
    """Make a key, and print it this once."""
    return agent.add_key(
        name, scopes=scopes, domains=domains, rate_limit=rate_limit, no_teacher=no_teacher
    )


@command(keys)
def list(agent: Agent) -> Result:
    """List the keys' names and limits."""
    return agent.keys()


@command(keys)
def remove(agent: Agent, name: str) -> Result:
    """End a key. Removing the last one does not open a server."""
    return agent.remove_key(name)


@command(keys)
def off(agent: Agent) -> Result:
    """Let the servers answer with no key again, once every key has been removed."""
    return agent.turn_keys_off()
