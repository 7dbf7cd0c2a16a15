"""The split that a row says it belongs to."""

from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, truth
from cfr_ray.data.splits import TEST, TRAIN, split_name

# These count only where their value is a split's name.
_SOMETIMES = ("set", "subset", "partition", "usage", "setname", "datasettype")


def split_of(row: Row) -> str | None:
    if (key := row.key("split")) is None:
        names = () if "split" in row.columns.mapped else _SOMETIMES
        for key in row.fields:
            if plain(key) in names and key in row.others() and _kind(row.fields[key]):
                break
        else:
            return None
    value = row.use("split", key)
    if (flag := truth(value)) is not None and (name := split_name(key)):  # As in `is_test`.
        return name.kind if flag else TEST if name.kind == TRAIN else TRAIN
    if not (kind := _kind(value)) and not is_empty(value):
        row.warn(
            "split",
            f"{key!r} is {value!r:.40}, which names no split, so the row is not held out. "
            "Write test there for the rows to test on",
        )
    return kind or TRAIN


def _kind(value: object) -> str | None:
    name = split_name(value) if isinstance(value, str) and len(value) < 40 else None
    return name.kind if name else None
