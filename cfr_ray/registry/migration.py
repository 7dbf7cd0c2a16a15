"""Bringing what older releases stored to today's format, as it is opened.

No other module knows of an older format. Nothing is written back: the next release is stored in
today's format, and the old ones stay as they are.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cfr_ray.data.weights import Files
from cfr_ray.errors import CfrError, StorageError
from cfr_ray.evaluation.record import RECORD_FILE
from cfr_ray.routing.moments import PackedMoments

FORMAT = 4
"""Raise it for any change to what is stored, and add an archive to `tests/stored/`."""

Fields = dict[str, Any]

_LEFT_OUT: dict[str, Fields] = {
    "expert": {"kind": "lora", "closed": False},
    "train": {"min_steps": 0, "validation": 0.0},
    "router": {"text_embedder": None, "image_embedder": None},
}
"""Formats 1 to 3 did not write these values, which are not today's defaults."""
_OLD_MAX_TOKENS, _OLD_GPU_MAX_TOKENS, _DEFAULT_MARGIN = 128, 512, 5.0
_GPU_PRESETS_MODELS = (
    "Qwen/Qwen3-VL-8B-Instruct",
    "Qwen/Qwen3-VL-4B-Instruct",
    "OpenGVLab/InternVL3_5-8B-HF",
)
_UNMEASURED_ANSWER = 512
"""Taken for the tokens of an expert's longest training answer, which was not stored."""
_OF_A_DOMAIN = ("expert", "lear", "train", "data")
_ALWAYS_IMAGES: dict[str, bool] = {}
"""By the checksum of a domain's moments, since many releases share them."""


def _nothing(_: object) -> Files:
    raise StorageError("It is out of reach.")


@dataclass(frozen=True)
class Surroundings:
    """What a manifest's migration may read beside it. An export has little of it."""

    artifact: Callable[[str], Files] = _nothing
    """From a checksum to that artifact's files."""
    earlier: Callable[[], Iterator[Fields]] = lambda: iter(())
    """The manifests of the releases before it, as they were stored, the newest first."""


def migrated_manifest(fields: Fields, around: Surroundings) -> Fields:
    if fields["format"] > FORMAT:
        raise StorageError(
            f"This release has format {fields['format']}, and this cfr-ray reads up to {FORMAT}. "
            "Upgrade cfr-ray."
        )
    if fields["format"] == FORMAT:
        return fields
    settings, defaults = _settings(fields["settings"]), _settings(fields["defaults"])
    learned_by = _releases_that_learned(fields, around)
    domains = [_domain(each, defaults, learned_by, around) for each in fields["domains"]]
    return fields | {
        "format": FORMAT,
        "settings": settings,
        "defaults": defaults,
        "domains": domains,
    }


def migrated_record(files: Files, max_tokens: int | None, source: str) -> Files:
    """The answers of a test record. `max_tokens` is its release's, and `source` its test file."""
    if RECORD_FILE in files:
        return files
    old, limit = json.loads(files["answers.json"]), max_tokens or _OLD_MAX_TOKENS
    count = len(old["references"])
    lengths, chances, names = (
        json.loads(files.get(f"{name}.json", b"null")) for name in ("lengths", "chances", "names")
    )
    answers: list[Fields] = [{} for _ in range(count)]
    for row, texts in enumerate(old["answers"]):
        for key, text in texts.items():
            most_tokens = len(text.encode()) + 1
            guess = min(most_tokens, limit), most_tokens > limit
            tokens, cut = lengths[row][key] if lengths else guess
            if text or tokens:  # An expert that was never asked was stored as saying nothing.
                answers[row][key] = [text, tokens, cut, chances[row][key] if chances else None]
    record = {
        "references": old["references"],
        "kinds": old.get("kinds") or [""] * count,
        "names": names or [[n, f"test row {n} of {source}", []] for n in range(1, count + 1)],
        "answers": answers,
    }
    return {RECORD_FILE: json.dumps(record).encode()}


def _settings(old: Fields) -> Fields:
    """Where a default has changed, a value that is the old default becomes the new one."""
    new = {name: dict(each) if isinstance(each, dict) else each for name, each in old.items()}
    for name, values in _LEFT_OUT.items():
        new[name] = values | new[name]
    if new["router"].get("fallback") is None:
        new["router"].pop("fallback", None)
    on_gpu_preset = new["backbone"]["model"] in _GPU_PRESETS_MODELS
    is_benchmark = any(str(each).startswith("dcl-") for each in new["domains"].values())
    usual = _OLD_GPU_MAX_TOKENS if on_gpu_preset else _OLD_MAX_TOKENS
    if new["generate"]["max_tokens"] == usual and not is_benchmark:
        new["generate"]["max_tokens"] = None
    if on_gpu_preset and new["expert"]["projector"] == "lora" and not new["serve"].get("upstream"):
        new["expert"]["projector"], new["train"]["projector_learning_rate"] = True, 2e-5
    new["review"]["margin"] = min(new["review"]["margin"], _DEFAULT_MARGIN)
    return new


def _releases_that_learned(fields: Fields, around: Surroundings) -> dict[str, Fields]:
    """By a training's fingerprint, the manifest that added it, unless that release has ended."""
    wanted = {each["fingerprint"] for d in fields["domains"] for each in d["trainings"]}
    found: dict[str, Fields] = {}
    manifest: Fields | None = fields
    earlier = around.earlier()
    while manifest:
        for domain in manifest["domains"]:
            is_learned = manifest["stages"][-1]["learned"] == domain["name"]
            if is_learned and not manifest["change"].startswith("merge "):
                found.setdefault(domain["trainings"][-1]["fingerprint"], manifest)
        manifest = None if wanted <= found.keys() else next(earlier, None)
    return found


def _domain(
    old: Fields, defaults: Fields, learned_by: dict[str, Fields], around: Surroundings
) -> Fields:
    has_weights = old["expert"] != old.get("answering")
    trainings: list[Fields] = []
    for training in old["trainings"]:
        release = learned_by.get(training["fingerprint"])
        settings = _settings(release["settings"]) if release else _guessed(old, training, defaults)
        corrections = release and release.get("corrections")
        took_no_steps = training.get("seconds") == 0 and settings["expert"]["kind"] != "head"
        is_carried = training["fingerprint"].startswith("carried-")
        trainings.append(
            {
                "uri": training["uri"],
                "checksum": training["checksum"],
                "seconds": training.get("seconds", 0),
                "settings": _with_absolute_images(settings, training, old.get("tests", ())),
                "settings_lost": release is None and has_weights,
                "comparable": False,
                "enrolled": has_weights and took_no_steps and not (trainings or is_carried),
                "carried": is_carried,
                "corrections": {"rows": corrections["given"]} if corrections else None,
            }
        )
    return old | {
        "trainings": trainings,
        "readout": old.get("answering"),
        "head_moments": old["moments"],  # If it has any, they are among the router's.
        "weights": old["expert"] if has_weights else None,
        "needs_image": _needs_image(old, around),
        "longest_answer": _UNMEASURED_ANSWER if has_weights else 0,
    }


def _guessed(domain: Fields, training: Fields, defaults: Fields) -> Fields:
    """The agent's defaults for a domain, with what its test set and its training still tell."""
    settings = {name: dict(defaults[name]) for name in _OF_A_DOMAIN}
    for key, value in defaults["domains"].items():
        name, section, setting = key.split(".", 2)
        if name == domain["name"] and section in settings and "." not in setting:
            settings[section][setting] = value
    if test := _test_of(training, domain.get("tests", ())):
        settings["data"] = dict(test["data"])
    settings["data"]["description"] = domain.get("description")
    settings["train"]["seed"] = training["seed"]
    if domain["expert"] == domain.get("answering"):
        settings["expert"]["kind"] = "head"
    return settings


def _with_absolute_images(settings: Fields, training: Fields, tests: Sequence[Fields]) -> Fields:
    """A domain's sections of these settings. Only a test set kept `data.images` as a full path."""
    own = {name: dict(settings[name]) for name in _OF_A_DOMAIN}
    if own["data"]["images"] and (test := _test_of(training, tests)):
        own["data"]["images"] = test["data"]["images"] or own["data"]["images"]
    return own


def _test_of(training: Fields, tests: Sequence[Fields]) -> Fields | None:
    """The test set that came with these training rows."""
    for test in tests:
        if any(f"{each['uri']}/".startswith(f"{training['uri']}/") for each in test["sources"]):
            return test
    return tests[0] if len(tests) == 1 and not tests[0]["sources"] else None


def _needs_image(domain: Fields, around: Surroundings) -> bool:
    """A head said so itself. For a LoRA, the moments count the rows that had an image."""
    with suppress(CfrError):
        if domain.get("by_head") and domain.get("answering"):
            described = json.loads(around.artifact(domain["answering"])["answering.json"])
            return bool(described["needs_images"])
        if (digest := domain["moments"]) not in _ALWAYS_IMAGES:
            moments = PackedMoments(around.artifact(digest))
            _ALWAYS_IMAGES[digest] = "image" in moments and moments["image"].count == domain["rows"]
        return _ALWAYS_IMAGES[digest]
    return False
