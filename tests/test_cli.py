import json

import pytest

from cfr_ray import Agent
from cfr_ray.cli.main import run
from tests import tiny
from tests.processes import beyond_loopback, python, started, wait_until


@pytest.fixture
def cfr(capfd):
    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return call


def test_help_and_check_import_neither_torch_nor_ray(domains):
    code = f"""
import sys
from cfr_ray.cli.main import run
assert run(["--help"]) == run(["check", {str(domains["bins"])!r}]) == 0
print(sorted({{"torch", "ray", "mlflow"}} & set(sys.modules)))"""
    assert python(code).stdout.splitlines()[-1] == "[]"


def test_json_output_has_the_promised_keys(cfr, trained, domains):
    image = domains["bins"] / "images/0.png"
    for arguments, keys in [
        (["status"], "release champion method domains router_sha256"),
        (["evaluate", "--release", "1"], "domains stages matrix routing metrics"),
        (["ask", "which bin is this", "--image", image], "answer expert scores familiarity"),
        (["check", domains["bins"], "--samples"], "rows problems warnings samples"),
        (["releases"], "releases"),
    ]:
        status, out, _ = cfr(*arguments, "--home", trained.home, "--json")
        assert status == 0 and set(keys.split()) <= set(json.loads(out))
        status, out, _ = cfr(*arguments, "--home", trained.home)
        assert status == 0 and "bin" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "--agent", "other"], "has learned nothing yet"),
        (["status", "--release", "9"], "no release 9"),
        (["ask", "hi", "--expert", "nope"], "auto, base, bins, colour"),
        (["ask", "hi", "--image", "gone.png"], "image not found"),
        (["ask"], "no question"),
        (["learn", "nowhere"], "no such file"),
        (["learn", "x", "--set", "train.epoch=1"], "no such setting"),
        (["learn", "x", "--config", "nope"], "neither a preset"),
        (["learn"], "Missing argument"),
        (["serve", "--host", "0.0.0.0"], "CFR_API_KEY"),
    ],
)
def test_wrong_input_exits_2_with_a_short_message(cfr, trained, arguments, message):
    status, out, err = cfr(*arguments, "--home", trained.home, "--json")
    assert status == 2 and message in json.loads(out)["error"]["message"]
    assert "Traceback" not in err


def test_check_exits_2_on_problems_and_prints_users_text_as_text(cfr, tmp_path):
    rows = [{"question": "[red]\x1b[2J", "answer": "a"}, {"question": "q"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    status, out, _ = cfr("check", tmp_path / "a.json", "--samples")
    assert status == 2 and "[red]\\x1b[2J" in out and "a.json row 2: no answer" in out


def test_a_killed_learn_runs_again_quietly_and_only_on_loopback(agent, domains, tmp_path):
    command = [
        "-m",
        "cfr_ray",
        "learn",
        domains["mixed"] / "train.jsonl",
        "--home",
        agent.home,
        "--json",
    ]
    command += ["--set", "train.max_steps=3", "--set", "review.margin=100"]
    before = agent.status()
    with started(command, tmp_path) as first:
        wait_until(
            lambda: first.members() and list(agent.home.glob("cache/rows/*/train0/*.samples"))
        )
        first.process.kill()
    assert agent.status() == before

    with started(command, tmp_path) as second:
        sockets, trained_on = set(), set()

        def finished():
            sockets.update(second.sockets())
            trained_on.update(second.named("RayTrainWorker"))
            return second.process.poll() is not None

        wait_until(finished, 400)
        wait_until(lambda: not second.members(), 30)
    assert second.json()["champion"] == 3
    assert trained_on and any(listening for listening, _ in sockets)
    assert beyond_loopback(sockets) == set()
    ours = ("mixed: ", "Warning: ", "Solving", "Answering")
    assert [line for line in second.err.read_text().splitlines() if not line.startswith(ours)] == []
    assert not list(agent.home.glob("cache/rows/*"))
    assert Agent(home=agent.home).ask("what colour", tiny.png()).answer == "red"
