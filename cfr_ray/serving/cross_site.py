"""Refusing the requests that another site's page makes a browser send.

A server with a key needs none of this, since such a page does not have the key.
"""

import ipaddress
import re
import shlex
from collections.abc import Iterable

from starlette.datastructures import Headers

from cfr_ray.serving.protocol import ApiError

_SENT_WITHOUT_PREFLIGHT = (
    "",
    "text/plain",
    "application/x-www-form-urlencoded",
    "multipart/form-data",
)
"""A browser sends a body of these types to any site, without asking the site first."""
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Sites:
    """The host names of this server, and the origins of the pages that may call it."""

    def __init__(self, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._names = {"", "localhost", *map(host_name, self._hosts)}
        self.origins = [_DEFAULT_PORT.sub(r"\1\2", each.lower().rstrip("/")) for each in origins]
        """Spelled as a browser sends them."""

    def refusal(self, headers: Headers) -> ApiError | None:
        """Return the error for a request with a foreign `Host`, or from a foreign page."""
        name, origin = host_name(headers.get("host", "")), headers.get("origin")
        # A site can point its own name at this machine (DNS rebinding), but not an IP address.
        if not (name in self._names or name.endswith(".localhost") or _is_address(name)):
            message = (
                f"This server has no API key, so it does not answer to the name {name!r:.260}. "
                f"If the name is yours, start it with {_option('serve.hosts', name)}"
            )
            return ApiError(403, "host_not_allowed", message)
        if origin is None and not _is_embedded_elsewhere(headers):
            return None
        if origin and (is_same_origin(headers) or self._allows(origin.lower())):
            return None
        named = origin if origin and origin != "null" else "https://SITE"
        message = (
            "This server has no API key, so it refuses requests from other sites' pages. "
            f"If the page is yours, start the server with {_option('serve.origins', named)}"
        )
        return ApiError(403, "origin_not_allowed", message)

    def _allows(self, origin: str) -> bool:
        """A proxy may rewrite `Host`, so a page at one of `serve.hosts` is our own too."""
        is_listed = origin in self.origins or "*" in self.origins
        return is_listed or origin.partition("://")[2] in self._hosts


def check_content_type(headers: Headers) -> None:
    """Refuse a body that a page could have sent without the browser's preflight request."""
    if headers.get("content-type", "").partition(";")[0].strip().lower() in _SENT_WITHOUT_PREFLIGHT:
        message = "Send the body as JSON. With curl, add -H 'Content-Type: application/json'"
        raise ApiError(415, "unsupported_media_type", message)


def is_same_origin(headers: Headers) -> bool:
    """Whether `Origin`, if there is one, is the host and port that the request went to."""
    origin = headers.get("origin")
    return origin is None or origin.lower().partition("://")[2] == headers.get("host", "?").lower()


def host_name(host: str) -> str:
    """Return a `Host` header without its port, and without the brackets of an IPv6 address."""
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_embedded_elsewhere(headers: Headers) -> bool:
    """Whether another site loads this as an image or a script, which sends no `Origin`."""
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-mode") != "navigate"


def _option(setting: str, value: str) -> str:
    return "--set " + shlex.quote(f"{setting}={value[:260]}")
