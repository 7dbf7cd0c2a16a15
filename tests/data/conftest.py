import json
import re
import shlex

import pytest

from cfr_ray import Agent
from tests import tiny


@pytest.fixture
def check(tmp_path):
    def run(data, **settings):
        overrides = {f"data.{key}": value for key, value in settings.items()}
        return Agent(home=tmp_path / "no-home").check(data, overrides=overrides, samples=True)

    return run


@pytest.fixture
def save(tmp_path):
    """Write rows as JSON Lines, in a folder that has red.png and blue.png."""
    (folder := tmp_path / "rows").mkdir()
    for colour in ("red", "blue"):
        (folder / f"{colour}.png").write_bytes(tiny.png(colour))

    def write(*rows, name="train.jsonl"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
        return folder / name

    return write


@pytest.fixture
def follow(capsys, tmp_path):
    """Paste the advice of the message with these words into `cfr check`, as a shell would."""
    from cfr_ray.cli.main import run

    def check(*arguments):
        run(["check", *map(str, arguments), "--samples", "--json", "--home", str(tmp_path / "h")])
        return json.loads(capsys.readouterr().out)

    def paste(data, words):
        first = check(data)
        message = next(text for text in first["problems"] + first["warnings"] if words in text)
        advice = re.search(r"(?:--set (?:'.*?'(?= )|\S+) |--skip-bad-rows )+", message, re.DOTALL)
        second = check(data, *shlex.split(advice[0]))
        assert second["problems"] == [] and message not in second["warnings"]
        return second

    return paste
