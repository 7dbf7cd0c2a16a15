"""Who may call."""

import hashlib
import hmac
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


def check_caller(request: Request, digest: bytes | None, *, allow_open: bool) -> None:
    if digest is not None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key_digest(key) or b"", digest):
            raise ApiError(401, "invalid_api_key", "Send the key as `Authorization: Bearer KEY`.")
    # `serve deploy` chooses the host itself, so look at the address that the request came to.
    elif not (allow_open or is_loopback((request.scope.get("server") or [""])[0])):
        message = f"Beyond loopback, the server needs {KEY_VARIABLE} or serve.allow_no_key."
        raise ApiError(403, "no_api_key_set", message)
    elif request.method == "POST":
        check_content_type(request.headers)


def check_reviewer(request: Request, digest: bytes | None) -> None:
    """The inbox shows what all callers asked, so `serve.allow_no_key` does not open it.

    Nor do `serve.hosts` and `serve.origins`: a proxy or another site's page arrives on loopback.
    """
    hosts = ((request.scope.get("server") or [""])[0], request.url.hostname or "")
    is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
    if digest is not None:
        check_caller(request, digest, allow_open=False)
    elif is_proxied or not (all(map(is_loopback, hosts)) and is_same_origin(request.headers)):
        raise ApiError(403, "no_api_key_set", f"Beyond loopback, the inbox needs {KEY_VARIABLE}.")


def sent_key(request: Request, digest: bytes | None) -> str | None:
    """The server's key, from a request that has passed `check_caller`."""
    return request.headers["authorization"].partition(" ")[2] if digest else None
