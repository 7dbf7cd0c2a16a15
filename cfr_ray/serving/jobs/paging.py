"""OpenAI's cursor pagination."""

from collections.abc import Sequence
from typing import Any

from starlette.datastructures import QueryParams

from cfr_ray.serving.api.body import invalid

_MOST = 10_000


def page(items: Sequence[dict[str, Any]], query: QueryParams, default: int) -> dict[str, Any]:
    """Return the `limit` items that follow the one whose id is `after`."""
    limit = query.get("limit") or str(default)
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= _MOST):
        raise invalid("limit", f"should be from 1 to {_MOST:,}")
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise invalid("after", f"nothing in this list has the id {after!r:.80}")
        items = items[ids.index(after) + 1 :]
    shown = items[: int(limit)]
    return {
        "object": "list",
        "data": shown,
        "has_more": len(items) > len(shown),
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
    }
