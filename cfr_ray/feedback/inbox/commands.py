"""The commands that learn from an inbox, as they can be pasted into a shell."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cfr_ray.data.location import Location
from cfr_ray.registry.manifest import Release

_MOST_CORRECTIONS = 1000
"""The highest value of `train.corrections`."""


@dataclass(frozen=True)
class Commands:
    log: Location
    release: Release
    spell: Callable[..., str]
    """Makes a command of its words, with the `--agent` and `--home` in use."""

    def write_files(self, out: str, options: Sequence[str] = ()) -> str:
        return self.spell("inbox", str(self.log), "--out", out, *options)

    def learn(self, domain: str, file: str, *options: str) -> str:
        """Return the command that extends this domain, or learns it if it is new."""
        is_known = any(each.name == domain for each in self.release.manifest.domains)
        return self.spell("learn", f"{domain}={file}", *["--extend"] * is_known, *options)

    def learn_corrections(self, domain: str, file: str, count: int) -> str:
        """Past `train.corrections` rows, `learn` would take them for new data."""
        if self.release.manifest.defaults.train.corrections < count <= _MOST_CORRECTIONS:
            return self.learn(domain, file, "--set", f"train.corrections={count}")
        return self.learn(domain, file)


def new_folder_name() -> str:
    """Return a name for `--out`, which takes only a new folder."""
    return time.strftime("inbox-%Y%m%d-%H%M%S")
