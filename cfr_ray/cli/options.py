"""The options that commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperCommand

from cfr_ray.agent import Agent
from cfr_ray.config.command_line import use_options
from cfr_ray.errors import SettingsError
from cfr_ray.registry.home import Home

DomainsArgument = Annotated[
    list[str], Argument(metavar="[NAME=]DATA...", help="A file, or a folder with train.*.")
]
SkipOption = Annotated[
    bool, Option("--skip-bad-rows", help="Leave bad rows out, and say how many.")
]
ConfigOption = Annotated[
    str | None, Option("--config", metavar="FILE|PRESET", help="A YAML file, or a preset's name.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")
]
ReleaseOption = Annotated[str, Option("--release", metavar="N|ALIAS", help="The release to read.")]
ExpertOption = Annotated[
    str, Option("--expert", metavar="NAME", help="Ask this expert, or `base` for none.")
]
ForceOption = Annotated[
    bool, Option("--force", help="Answer even what is unfamiliar or lacks its image.")
]
SchemaOption = Annotated[
    str | None, Option("--schema", metavar="FILE", help="Answer in JSON that fits this schema.")
]
TeacherOption = Annotated[
    str | None,
    Option("--teacher", metavar="URL", help="The OpenAI-compatible API for the scorer `judge`."),
]

_PANEL = "Every command"
_Home = Annotated[
    str | None,
    Option(
        "--home",
        metavar="DIR",
        help="Where agents are kept. Else MLFLOW_TRACKING_URI, CFR_HOME, or ./cfr-home.",
        rich_help_panel=_PANEL,
    ),
]
_Name = Annotated[str, Option("--agent", metavar="NAME", help="The agent.", rich_help_panel=_PANEL)]
_Json = Annotated[bool, Option("--json", help="Print one JSON document.", rich_help_panel=_PANEL)]
_Verbose = Annotated[
    bool, Option("--verbose", help="Show the libraries' logs.", rich_help_panel=_PANEL)
]


INTO = "\0"


class MarkingInto(TyperCommand):
    """Puts `INTO` among the arguments where `--into` stands, which the parser would forget."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = next((at for at, each in enumerate(args) if each.partition("=")[0] == "--into"), None)
        return super().parse_args(ctx, args if at is None else [*args[:at], INTO, *args[at:]])


def command(
    app: Typer, agent: str = "default", kind: type[TyperCommand] | None = None
) -> Callable[[Callable[..., Any]], None]:
    """Register a function of an `Agent` and its own options, adding the shared options."""

    def register(function: Callable[..., Any]) -> None:
        def invoke(
            *,
            home: _Home = None,
            name_of_agent: _Name = agent,
            as_json: _Json = False,
            verbose: _Verbose = False,
            **own: Any,
        ) -> Any:
            chosen = Agent(name_of_agent, home, progress=True)
            use_options(Home.find(home).options(chosen.name))
            return function(chosen, **own)

        _, *own = inspect.signature(function, eval_str=True).parameters.values()
        *shared, _ = inspect.signature(invoke).parameters.values()
        invoke.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        invoke.__annotations__ = {p.name: p.annotation for p in (*own, *shared)}
        app.command(function.__name__, help=function.__doc__, cls=kind)(invoke)

    return register


def overrides(assignments: list[str] | None) -> dict[str, str | None]:
    """Values stay text, and each setting's own type reads them."""
    values: dict[str, str | None] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set {assignment}: expected KEY=VALUE.")
        values[key.strip()] = None if value.strip() == "null" else value.strip()
    return values
