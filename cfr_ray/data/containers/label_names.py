"""The names of numbered labels, from Arrow's metadata or from a data set's card."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from cfr_ray.data.containers.base import Notice, Numbered
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.values import parsed, truth
from cfr_ray.data.location import Location
from cfr_ray.data.splits import kind_of
from cfr_ray.errors import DataError

Names = dict[int, str]
_CARDS = ("README.md", "dataset_infos.json", "dataset_info.json")
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


def names_in(feature: Any) -> Names:
    """A ClassLabel's names, also where it is a list's item."""
    if isinstance(feature, list) and feature:
        return names_in(feature[0])
    if not isinstance(feature, dict):
        return {}
    if isinstance(names := feature.get("names"), list):
        return dict(enumerate(names))
    if isinstance(names, dict):
        return {int(number): name for number, name in names.items()}
    inner = ("feature", "dtype", "sequence", "list", "class_label")
    return next(filter(None, (names_in(feature.get(key)) for key in inner)), {})


def named(value: Any, names: Names, columns: Columns) -> Any:
    """Put names in the place of a number, of a list of numbers, or of a multi-hot list."""
    if isinstance(value, list):
        flags = [*map(truth, value)]
        if len(value) == len(names) > 2 and None not in flags and columns.settings.lists != "json":
            return [name for name, flag in zip(names.values(), flags, strict=True) if flag]
        return [named(item, names, columns) for item in value]
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,9}", value) and value not in names.values():
        value = int(value)
    if type(value) is not int:
        return value
    if value >= 0 and value not in names:
        raise DataError(f"no such label: the data set names {len(names)}, and this is {value}")
    return names.get(value)  # Unlabelled rows hold -1.


def with_card_names(
    rows: Iterator[Numbered], file: Location, columns: Columns
) -> Iterator[Numbered]:
    """Name the rows' numbered answers as the data set's card does, if it has one."""
    card, names = _card(file)
    if not names:
        yield from rows
        return
    is_told = False
    for number, row in rows:
        keys = columns.candidates(tuple(row)).get("answer", []) if isinstance(row, dict) else []
        for key in filter(names.__contains__, keys):
            assert isinstance(row, dict)
            numbers = parsed(row[key])
            try:
                row[key] = named(numbers, names[key], columns)
            except DataError as error:
                row = DataError(f"{error}. Add it to {card}")
                break
            if not is_told and row[key] and row[key] != numbers:
                is_told = True
                yield 0, Notice(f"the numbers in {key!r} are read as their names in {card}")
        yield number, row


def _card(file: Location) -> tuple[str, dict[str, Names]]:
    """The name of the file's card, and the names that it gives for each column.

    A card covers its own folder, and folders for `data`, for a split or for a configuration.
    """
    folders = [file.parent, file.parent.parent, file.parent.parent.parent]
    for depth, folder in enumerate(folders):
        between = {f.name for f in folders[:depth] if f.name != "data" and not kind_of(f.name)}
        for name in _CARDS if len(between) < 2 else ():
            try:
                configs = _configs(folder / name) if (folder / name).is_file() else {}
            except (OSError, ValueError, TypeError, AttributeError, KeyError, yaml.YAMLError):
                continue  # Any project has a README, and most are no card.
            found = [each for config, each in configs.items() if between <= {config}]
            if found and all(each == found[0] for each in found):
                return name, found[0]
    return "", {}


def _configs(card: Location) -> dict[str, dict[str, Names]]:
    """For each of the data set's configurations, the names for each column."""
    text = card.read().decode("utf-8-sig")
    if card.suffix == ".json":
        infos = json.loads(text)
        infos = {"": infos} if "features" in infos else infos
        features = {name: info["features"] for name, info in infos.items()}
    else:
        match = _FRONT_MATTER.match(text)
        # The base loader keeps a name such as `no` as text.
        infos = yaml.load(match[1], yaml.BaseLoader).get("dataset_info", []) if match else []
        features = {
            info.get("config_name", ""): {each["name"]: each for each in info["features"]}
            for info in (infos if isinstance(infos, list) else [infos])
        }
    return {
        config: {key: names for key, each in described.items() if (names := names_in(each))}
        for config, described in features.items()
    }
