"""A row's fields while they are read. Whatever no reader takes is reported as ignored."""

from typing import Any

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.column_survey import example
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.fields.values import FormulaError, is_empty, without_nulls
from cfr_ray.data.problems import ColumnError
from cfr_ray.errors import DataError


class Row:
    def __init__(
        self,
        fields: dict[str, Any],
        columns: Columns,
        usage: Usage,
        place: str,
        *,
        cells: bool,
        padded: bool = False,
    ) -> None:
        """With `cells`, all its values are text. With `padded`, Arrow has added nulls to it."""
        self.fields, self.columns, self.usage, self.place = fields, columns, usage, place
        self.settings, self.cells, self.padded = columns.settings, cells, padded
        self._candidates = columns.candidates(tuple(fields))
        self._used: set[str] = set()

    def keys(self, role: str) -> list[str]:
        """Those that could still play this role."""
        keys = self._candidates.get(role)
        return [key for key in keys if key not in self._used] if keys else []

    def key(self, role: str) -> str | None:
        """The one key for a role. Others may only be empty, or say the same."""
        keys = self.keys(role)
        if len(keys) > 1:
            keys = [key for key in keys if not is_empty(self.fields[key])] or keys[:1]
            if any(self.fields[key] != self.fields[keys[0]] for key in keys):
                raise self._two_candidates(role, keys)
        return keys[0] if keys else None

    def take(self, role: str) -> Any:
        key = self.key(role)
        return None if key is None else self.use(role, key)

    def use(self, role: str, key: str) -> Any:
        self._used.add(key)
        self.usage.used.setdefault(role, {})[key] = None
        if isinstance(value := self.fields[key], FormulaError):
            raise DataError(f"formula error: {value} in {key!r}")
        return value

    def unpadded(self, key: str, value: Any) -> Any:
        """A value from within this key, without Arrow's nulls. Those in JSON text are meant."""
        is_padded = self.padded and not isinstance(self.fields[key], str)
        return without_nulls(value) if is_padded else value

    def sharing(self, shared: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
        """An inner row with these keys of this one. Report those that its own keys hide."""
        for key in shared.keys() & inner.keys():
            if shared[key] != inner[key] and not is_empty(shared[key]):
                self.usage.leave_out(key, has_value=True)
        return shared | inner

    def unused(self) -> list[str]:
        return [key for key in self.fields if key not in self._used]

    def spare(self) -> list[str]:
        """The unused keys that have a value, and that `data.ignore` does not name."""
        keys, ignored = self.unused(), self.columns.ignored
        return [key for key in keys if plain(key) not in ignored and not is_empty(self.fields[key])]

    def others(self) -> list[str]:
        """The spare keys that no setting or usual name gives a part in the prompt or answer."""
        if not (spare := self.spare()):
            return spare
        roles = {"question", "answer", "turns", *self.columns.mapped} - {"id"}
        return [key for key in spare if not any(key in self.keys(role) for role in roles)]

    def warn(self, topic: str, text: str) -> None:
        self.usage.note(topic, self.place, text)

    def ignoring(self, *keys: str) -> str:
        """The setting that leaves these keys out as well."""
        return setting("ignore", *self.settings.ignore, *keys)

    def _two_candidates(self, role: str, keys: list[str]) -> ColumnError:
        uses = {key: f"to use {key!r} (such as {example(self.fields[key])})" for key in keys}
        choices = ", or ".join(f"{setting(f'columns.{role}', key)} {uses[key]}" for key in keys)
        return ColumnError(
            f"two candidates for the {role}: {keys[0]!r} and {quoted(keys[1:])}. Pass {choices}"
        )
