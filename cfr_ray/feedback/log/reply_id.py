"""A logged reply's `id`, which says by itself when it was given and by which release.

So any ingress can check feedback at once, even before the request's line has been written. Its
checksum catches a mistyped id, or another agent's. It is no secret.
"""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass

ID_SEPARATOR = "."
"""In the id of a teacher's response, it stands between the log's id and the teacher's own."""
_ID = re.compile(r"([a-z]+[-_]([0-9a-f]{8})([0-9a-f]{6})([0-9a-f]{2})[0-9a-f]{10})([0-9a-f]{6})")


@dataclass(frozen=True)
class ReplyId:
    time: int
    release: int
    prompts: int
    """Only a completion has several."""


def new_id(prefix: str, agent: str, release: int, prompts: int) -> str:
    start = f"{prefix}{int(time.time()):08x}{release:06x}{prompts:02x}{secrets.token_hex(5)}"
    return start + _checksum(agent, start)


def read_id(text: str, agent: str) -> ReplyId | None:
    """None unless a server of this agent gave it while it kept a log."""
    match = _ID.fullmatch(text)
    if not match or match[5] != _checksum(agent, match[1]):
        return None
    return ReplyId(*(int(field, 16) for field in match.group(2, 3, 4)))


def _checksum(agent: str, start: str) -> str:
    return hashlib.sha256(f"{agent} {start}".encode()).hexdigest()[:6]
