"""The key that a request carries, and who may call a server that has no keys."""

import hashlib
import ipaddress

from fastapi import Request

from cfr_ray.serving.cross_site import check_content_type, is_same_origin
from cfr_ray.serving.protocol import ApiError

KEY_VARIABLE = "CFR_API_KEY"
UPSTREAM_KEY_VARIABLE = "CFR_UPSTREAM_KEY"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def key_digest(key: str | None) -> bytes | None:
    """Only the digest travels through Ray, whose dashboard shows a deployment's arguments."""
    return hashlib.sha256(key.strip().encode()).digest() if key and key.strip() else None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def sent_key(request: Request) -> str | None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def check_keyless_caller(request: Request, *, allow_open: bool) -> None:
    # `serve deploy` chooses the host itself, so look at the address that the request came to.
    if not (allow_open or is_loopback((request.scope.get("server") or [""])[0])):
        message = (
            f"Beyond loopback, the server needs a key from `keys add`, {KEY_VARIABLE} or "
            "serve.allow_no_key."
        )
        raise ApiError(403, "no_api_key_set", message)
    if request.method == "POST":
        check_content_type(request.headers)


def check_local_caller(request: Request) -> None:
    """Guard what shows others' requests or changes the agent. `serve.allow_no_key` opens neither.

    Nor do `serve.hosts` and `serve.origins`: a proxy or another site's page arrives on loopback.
    """
    hosts = ((request.scope.get("server") or [""])[0], request.url.hostname or "")
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    if is_proxied or not (all(map(is_loopback, hosts)) and is_same_origin(request.headers)):
        message = f"Beyond loopback, this needs a key from `keys add`, or {KEY_VARIABLE}."
        raise ApiError(403, "no_api_key_set", message)
