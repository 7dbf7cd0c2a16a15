"""The split that a row says it belongs to."""

from functools import lru_cache

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.fields.values import is_empty, truth
from cfr_ray.data.splits import TEST, TRAIN, split_name

# These count only where their value is a split's name.
_SOMETIMES = ("set", "subset", "partition", "usage", "setname", "datasettype")
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "image", "img", "row", "sample"}
_BARE_FLAGS = ("test", "testing", "train", "training", "val", "validation", "holdout", "heldout")
_YES_OR_NO = {"yes": True, "y": True, "x": True, "no": False, "n": False}


def split_of(row: Row) -> str | None:
    key = row.key("split")
    may_have_flags = "split" not in row.columns.mapped and (key is None or _flag_kind(key))
    if may_have_flags and (flagged := _by_flags(row, key)):
        return flagged
    if key is None:
        names = () if "split" in row.columns.mapped else _SOMETIMES
        for key in row.fields:
            if plain(key) in names and key in row.others() and _kind(row.fields[key]):
                break
        else:
            return None
    value = row.use("split", key)
    if (flag := _flag(value)) is not None and (name := split_name(key)):  # As in `is_test`.
        return name.kind if flag else TEST if name.kind == TRAIN else TRAIN
    if not (kind := _kind(value)) and not is_empty(value):
        row.warn(
            "split",
            f"{key!r} is {value!r:.40}, which names no split, so the row is not held out. "
            "Write test there for the rows to test on",
        )
    return kind or TRAIN


def _by_flags(row: Row, usual: str | None) -> str | None:
    """Read columns such as `is_valid` or `test`, of which a row may have several."""
    keys = [key for key in row.fields if _flag_kind(key)]
    if not keys:
        return None
    has_answer = row.keys("answer") or row.keys("turns")  # Else `train` may be a one-hot label.
    others = row.others()
    keys = [key for key in keys if key in others and _flag(row.fields[key]) is not None]
    keys = [key for key in keys if has_answer or plain(key) not in _BARE_FLAGS]
    if not keys:
        return None
    flags = {_flag_kind(key): _flag(row.use("split", key)) for key in keys}
    if usual is None:
        row.usage.split_flags.update(keys)
    held_out = sorted(str(kind) for kind, flag in flags.items() if flag and kind != TRAIN)
    return held_out[0] if held_out else TEST if flags == {TRAIN: False} else TRAIN


def doubt_about_flags(usage: Usage, ignore: tuple[str, ...]) -> str | None:
    """Refuse a flag that was taken by its name, if the rows do not bear that out."""
    if not (keys := sorted(usage.split_flags)):
        return None
    held_out, rows = usage.marked.total() - usage.marked[TRAIN], usage.marked.total()
    if any(usage.unused.get(key) for key in keys):
        cause = "is true or false in some rows only"
    elif held_out > usage.marked[TRAIN] and any(plain(key).endswith("valid") for key in keys):
        cause = f"would hold out {held_out:,} of {rows:,} rows"
    else:
        return None
    return (
        f"unclear split: {quoted(keys)} {cause}. Pass {setting('ignore', *ignore, *keys)} to "
        f"train on all rows, or {setting('columns.split', keys[0])} if it does mark the split"
    )


@lru_cache(1024)
def _flag_kind(key: str) -> str | None:
    """The split that a column of this name flags. A bare `valid` more often means correct."""
    name = split_name(key)
    if name and (plain(key) in _BARE_FLAGS or (name.rest and _FLAG_WORDS.issuperset(name.rest))):
        return name.kind
    return None


def _flag(value: object) -> bool | None:
    return (
        _YES_OR_NO.get(value.strip().lower(), truth(value)) if type(value) is str else truth(value)
    )


def _kind(value: object) -> str | None:
    name = split_name(value) if isinstance(value, str) and len(value) < 40 else None
    return name.kind if name else None
