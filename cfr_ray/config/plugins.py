"""The routers and methods that settings can name: our own, and those of installed packages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar, cast

from cfr_ray.errors import SettingsError

Base = TypeVar("Base")


def with_defaults(plugin: Any, base: type[Base]) -> Base:
    """Give an object from another package the defaults of a base class that it does not extend."""
    if not isinstance(plugin, base):
        plugin.__class__ = type(type(plugin).__name__, (type(plugin), base), {})
    return cast(Base, plugin)


@dataclass(frozen=True)
class MethodSpec:
    """What is known of a method without importing torch."""

    title: str
    load: Callable[[Any], Any]
    """From `Settings` to the `Method`. Only a process that runs the model calls it."""
    presets: tuple[str, str] = ("cpu", "gpu")
    """A new agent's default preset, without a GPU and with one."""
    views: frozenset[str] = frozenset({"prompt", "text", "image"})
    """The views that its runner gives a row that has both text and images."""
    fixed: tuple[str, ...] = ()
    """The settings, beside the backbone's, that cannot change after an agent's first release."""
    classifies: bool = False
    """Its experts pick a class for an image. So rows need no question, and one expert answers."""
    has_heads: bool = False
    """Whether embedders, heads, closed sets and validation apply. Its runner must then answer a
    row that was encoded for training, keep to `Weights.choices`, and give `log_chance`."""
    sequential: bool = False
    """Training reads the release that it builds on, so domains train one at a time."""


@dataclass(frozen=True)
class Table:
    """Names, each with the `module:attribute` that is imported when the name is used."""

    setting: str
    group: str
    """The entry point group through which another package adds a name."""
    built_in: dict[str, str]
    _loaded: dict[str, Any] = field(default_factory=dict)

    def names(self) -> list[str]:
        return sorted({*self.built_in, *entry_points(group=self.group).names})

    def __contains__(self, name: str) -> bool:
        return name in self.built_in or name in self.names()

    def load(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._entry(name).load()
        return self._loaded[name]

    def _entry(self, name: str) -> EntryPoint:
        if name in self.built_in:
            return EntryPoint(name, self.built_in[name], self.group)
        for entry in entry_points(group=self.group, name=name):
            return entry
        raise SettingsError(
            f"{self.setting}: {name} is not installed here. Install the package that provides "
            f"it, on every node. Installed are: {', '.join(self.names())}."
        )


ROUTERS = Table(
    "router.kind",
    "cfr_ray.routers",
    {
        "gaussian": "cfr_ray.routing.gaussian:Gaussian",
        "ridge": "cfr_ray.routing.ridge:Ridge",
    },
)
METHODS = Table(
    "method",
    "cfr_ray.methods",
    {
        "cf-router": "cfr_ray.methods.lora:SPEC",
        "lear": "cfr_ray.methods.lear:SPEC",
    },
)
