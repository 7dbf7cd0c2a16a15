"""`cfr keys`: adding, listing and removing an agent's API keys."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.sources import check_name
from cfr_ray.errors import InputError, NotFoundError
from cfr_ray.registry import keys
from cfr_ray.registry.keys import SCOPES, KeyRing, StoredKey
from cfr_ray.registry.store import Registry
from cfr_ray.serving.guards import KEY_VARIABLE
from cfr_ray.workflows.key_results import Key, Keys, NewKey

Names = str | Sequence[str]


def add_key(
    registry: Registry,
    name: str,
    scopes: Names,
    domains: Names | None,
    rate_limit: int | None,
    no_teacher: bool,
) -> NewKey:
    if check_name(name, "key").upper() == KEY_VARIABLE:
        raise InputError(f"{KEY_VARIABLE} is the name of the environment's key. Choose another.")
    if rate_limit is not None and rate_limit < 1:
        raise InputError("--rate-limit is a number of requests a minute, and at least 1.")
    secret = keys.new_key()
    stored = StoredKey(
        sha256=keys.key_hash(secret),
        scopes=_scopes(scopes),
        domains=None if domains is None else _domains(domains),
        rate_limit=rate_limit,
        no_teacher=no_teacher,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    with _changing(registry):
        ring = _ring(registry)
        # Some of MLflow's databases do not tell the cases of a tag's name apart.
        if taken := [each for each in (*ring.keys, *ring.damaged) if each.lower() == name.lower()]:
            raise InputError(
                f"Agent {registry.agent} has a key named {taken[0]}. Choose another name, or first "
                f"run: {cfr_command('keys', 'remove', taken[0])}"
            )
        warnings = _unlearned(registry, stored.domains or ())
        if not registry.exists():
            registry.create()
        keys.store_key(registry, name, stored)
    if not ring.required:
        warnings.append(f"From now on, the servers of {registry.agent} answer only with a key.")
    return NewKey(**dict(_shown(name, stored)), key=secret, warnings=warnings)


def list_keys(registry: Registry) -> Keys:
    ring = _ring(registry)
    warnings = [
        f"The key {name} cannot be read, and opens nothing. Upgrade cfr-ray, or run: "
        f"{cfr_command('keys', 'remove', name)}"
        for name in ring.damaged
    ]
    if ring.required and not ring.keys:
        warnings.append(
            f"No key is left, so the servers of {registry.agent} answer only {KEY_VARIABLE}. Add a "
            f"key or, to serve with none, run: {cfr_command('keys', 'off')}"
        )
    shown = [_shown(name, stored) for name, stored in ring.keys.items()]
    return Keys(keys=shown, required=ring.required, warnings=warnings)


def remove_key(registry: Registry, name: str) -> Keys:
    ring = _ring(registry)
    if name not in (names := [*ring.keys, *ring.damaged]):
        known = f"Its keys are: {', '.join(names)}." if names else "Check --home and --agent."
        raise NotFoundError(f"Agent {registry.agent} has no key of that name. {known}")
    with _changing(registry):
        keys.delete_key(registry, name)
    return list_keys(registry)


def turn_keys_off(registry: Registry) -> Keys:
    ring = _ring(registry)
    if names := [*ring.keys, *ring.damaged]:
        raise InputError(f"Agent {registry.agent} still has keys. Remove them: {', '.join(names)}.")
    if ring.required:
        with _changing(registry):
            keys.stop_requiring_keys(registry)
    return list_keys(registry)


@contextmanager
def _changing(registry: Registry) -> Iterator[None]:
    """Return only when every server that reaches MLflow goes by the change.

    The lock is not the agent's, so that removing a key never waits for a training.
    """
    with registry.home.lock(f"keys-{registry.agent}"):
        yield
    time.sleep(keys.FRESH_SECONDS)


def _ring(registry: Registry) -> KeyRing:
    return keys.read_keys(registry) if registry.exists() else KeyRing()


def _shown(name: str, stored: StoredKey) -> Key:
    return Key(name=name, **stored.model_dump(exclude={"sha256"}))


def _listed(names: Names) -> list[str]:
    split = names.split(",") if isinstance(names, str) else names
    return [*dict.fromkeys(name.strip() for name in split if name.strip())]


def _scopes(given: Names) -> Any:
    scopes = _listed(given)
    if not scopes or set(scopes) - set(SCOPES):
        raise InputError(f"--scopes takes some of {','.join(SCOPES)}, and got {given!r:.120}.")
    return tuple(scope for scope in SCOPES if scope in scopes)


def _domains(given: Names) -> tuple[str, ...]:
    if not (domains := _listed(given)):
        raise InputError("--domains names no domain. Leave it out for a key that reaches them all.")
    for name in domains:
        try:
            check_name(name, "domain")
        except InputError:
            raise InputError(f"--domains: no domain can be named {name!r:.120}.") from None
    return tuple(sorted(domains))


def _unlearned(registry: Registry, domains: Sequence[str]) -> list[str]:
    """Return warnings for what may be a mistyped agent or domain."""
    if (head := registry.head()) is None:
        return [f"Agent {registry.agent} has learned nothing yet. Check --home and --agent."]
    warnings = []
    for name in domains:
        if into := head.manifest.merged_into.get(name):
            if into not in domains:
                warnings.append(f"{name} was merged into {into}, which this key does not reach.")
        elif head.manifest.domain(name) is None:
            warnings.append(
                f"No domain is named {name} yet. The key reaches it once it is learned."
            )
    return warnings
