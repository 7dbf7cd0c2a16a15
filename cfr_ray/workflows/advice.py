"""Making the commands in an agent's errors, warnings and results reach that agent."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from cfr_ray.config.command_line import use_options

AgentClass = TypeVar("AgentClass", bound=type)


def advises_for_itself(agent_class: AgentClass) -> AgentClass:
    """Have each public method make its agent the one in use, for `cfr_command`.

    It stays in use after the call, since `serve` does its work in the `with` block that follows.
    """
    for name, method in list(vars(agent_class).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(agent_class, name, _in_use(method))
    return agent_class


def _in_use(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(agent: Any, *arguments: Any, **options: Any) -> Any:
        use_options(agent._home.options(agent.name))
        return method(agent, *arguments, **options)

    return call
