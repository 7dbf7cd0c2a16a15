"""An agent's API keys, as tags of its registered model. Only their hashes are stored."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from pydantic import BaseModel, PositiveInt, ValidationError

from cfr_ray.registry.home import Home

if TYPE_CHECKING:
    from cfr_ray.registry.store import Registry

Scope = Literal["ask", "feedback", "learn", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
FRESH_SECONDS = 1.0
"""The longest that a server goes by the keys that it last read, while MLflow answers."""
KEY_PATTERN = r"cfr-key-[0-9a-f]{48}"
"""What every stored key looks like, so that a log can leave it out without knowing it."""
_KEY_TAG = "cfr.key."
_REQUIRED_TAG = "cfr.keys_required"
"""It outlasts the last key, so that removing that key does not open a server."""


class StoredKey(BaseModel, frozen=True, extra="forbid"):
    """An unknown field may be a limit that this version cannot hold to, so it voids the key."""

    sha256: str
    scopes: tuple[Scope, ...]
    domains: tuple[str, ...] | None
    rate_limit: PositiveInt | None
    created: str
    no_teacher: bool = False
    """Whether the key's requests must never reach a teacher."""


@dataclass(frozen=True)
class KeyRing:
    keys: Mapping[str, StoredKey] = field(default_factory=dict)
    """By name."""
    required: bool = False
    """Whether callers need a key, even if none is left."""
    damaged: tuple[str, ...] = ()
    """The names of keys whose tags cannot be read. They open nothing."""


def new_key() -> str:
    return f"cfr-key-{secrets.token_hex(24)}"


def user_secret(registry: "Registry") -> str:
    """Return the secret of the log's `user` hashes.

    It is derived from a random id that the agent has for life, and that only MLflow's readers know.
    So a server needs no right to write, and two that start together agree.
    """
    return hashlib.sha256(f"users {registry.artifacts_run}".encode()).hexdigest()


def key_hash(key: str) -> str:
    """A fast hash is enough, since every stored key is long and random."""
    return hashlib.sha256(key.strip().encode()).hexdigest()


def read_keys(registry: "Registry") -> KeyRing:
    """Raise StorageError if MLflow cannot be read, or does not have the agent."""
    with registry.mlflow() as client:
        tags = client.get_registered_model(registry.agent).tags
    keys, damaged = {}, []
    for tag, value in sorted(tags.items()):
        if tag.startswith(_KEY_TAG):
            name = tag.removeprefix(_KEY_TAG)
            try:
                keys[name] = StoredKey.model_validate_json(value)
            except ValidationError:
                damaged.append(name)
    return KeyRing(keys, bool(keys or damaged) or _REQUIRED_TAG in tags, tuple(damaged))


def requires_keys(home: Home, agent: str) -> bool:
    """Return whether the agent's servers ask for a stored key. An export holds none."""
    if home.is_export:
        return False
    from cfr_ray.registry.store import Registry  # An export opens without MLflow.

    registry = Registry(home, agent)
    return registry.exists() and read_keys(registry).required


def store_key(registry: "Registry", name: str, key: StoredKey) -> None:
    registry.set_tag(_REQUIRED_TAG, "true")
    registry.set_tag(_KEY_TAG + name, key.model_dump_json(exclude_defaults=True))


def delete_key(registry: "Registry", name: str) -> None:
    registry.set_tag(_REQUIRED_TAG, "true")
    with registry.mlflow() as client:
        client.delete_registered_model_tag(registry.agent, _KEY_TAG + name)


def stop_requiring_keys(registry: "Registry") -> None:
    with registry.mlflow() as client:
        client.delete_registered_model_tag(registry.agent, _REQUIRED_TAG)
