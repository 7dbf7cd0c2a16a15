"""The holder of a key, as a route sees them."""

from dataclasses import dataclass

from cfr_ray.feedback.log.lines import LoggedRequest
from cfr_ray.registry.keys import Scope


@dataclass(frozen=True)
class Caller:
    """`Caller()` is whoever a server with no keys has let in."""

    name: str | None = None
    """The key's name."""
    scopes: frozenset[Scope] = frozenset({"admin"})
    domains: frozenset[str] | None = None
    """None stands for every domain."""
    cache_salt: str = ""
    """Keeps this key's cached prefixes and images apart from those of other keys."""
    no_teacher: bool = False
    """Whether this key's requests must never reach a teacher."""

    def may(self, scope: Scope) -> bool:
        return scope in self.scopes or "admin" in self.scopes

    def reaches(self, domain: str) -> bool:
        return self.domains is None or domain in self.domains

    def sees(self, request: LoggedRequest) -> bool:
        """Return whether the caller may read a logged request, and give feedback on it.

        A request belongs to its task, or to the domain that answered it or that it named. One that
        belongs to no domain is shown only if the key that sent it reaches no more than this one.
        """
        if self.domains is None:
            return True
        if request.takeover and request.takeover.task is not None:
            return request.takeover.task in self.domains
        if request.expert is not None:
            return request.expert in self.domains
        if request.model in self.domains:
            return True
        return request.key_domains is not None and self.domains.issuperset(request.key_domains)
