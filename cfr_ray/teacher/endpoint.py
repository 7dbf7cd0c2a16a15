"""Where the teacher is, and which domains may be sent to it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.errors import InputError, SettingsError

KEY_VARIABLE = "CFR_TEACHER_KEY"


@dataclass(frozen=True)
class Endpoint:
    """All that a client needs but the key, so it is safe to pickle and to show."""

    url: str
    settings: TeacherSettings
    budget_file: Path | None = None
    """Counts the day's requests, across commands and restarts. None counts them in memory."""

    @classmethod
    def of(cls, url: str, settings: TeacherSettings, budget_file: Path | None = None) -> "Endpoint":
        """Return the endpoint, or raise InputError for a bad address or key, or for no model."""
        url = checked_url(url)
        if settings.model is None:
            raise SettingsError(
                "teacher.model: name the model that the teacher should run, as in "
                "--set teacher.model=NAME."
            )
        read_key()
        return cls(url, settings, budget_file)


def checked_url(url: str) -> str:
    """Return the API's base address. An error never repeats it, since it may hold a secret."""
    try:
        parts = urlsplit(url := url.strip())
        is_web = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_web = False
    if not is_web or not url.isprintable() or " " in url:
        raise InputError("--teacher takes an API's address, such as https://api.example.com/v1.")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise InputError(
            f"--teacher takes no user, password or query. Put the key in {KEY_VARIABLE}."
        )
    return url.rstrip("/").removesuffix("/chat/completions")


def read_key() -> str:
    """Return the teacher's key, which is empty if there is none."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has a character that no HTTP header can hold.")
    return key


def barred(
    settings: TeacherSettings, domain: str | None, merged_into: Mapping[str, str] | None = None
) -> bool:
    """Return whether a domain's requests and rows must stay away from the teacher.

    Letter case is ignored. A merged domain and all of its old names are barred if one of them is.
    None stands for a domain that could not be told, which is barred if any is.
    """
    if domain is None:
        return bool(settings.barred)
    merged = {old.casefold(): new.casefold() for old, new in (merged_into or {}).items()}

    def current(name: str) -> str:
        return merged.get(name.casefold(), name.casefold())

    return current(domain) in map(current, settings.barred)
