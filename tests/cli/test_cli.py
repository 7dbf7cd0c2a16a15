import json
from functools import partial
from glob import glob
from itertools import count
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest

from cfr_ray import Agent
from cfr_ray.cli.main import run
from cfr_ray.workflows.demo.data import write_demo_data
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


def test_text_beyond_ascii_prints_in_an_ascii_locale(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nCafé 🍵?,ja", "utf-8")
    for flags, expected in (([], "Caf\\xe9"), (["--json"], '"Caf\\u00e9 \\ud83c')):
        command = ["-m", "cfr_ray", "check", "a.csv", "--samples", *flags]
        with started(command, tmp_path, PYTHONIOENCODING="ascii") as check:
            assert check.process.wait() == 0 and expected in check.out.read_text()


@pytest.mark.cluster
@pytest.mark.own_ray
def test_learn_survives_kills_and_runs_quietly_on_loopback(agent, domains, tmp_path):
    command = ["-m", "cfr_ray", "learn", domains["mixed"] / "train.jsonl", "--home", agent.home]
    command += ["--json", "--set", "train.max_steps=3", "--set", "review.margin=100"]
    before, sockets, trainers, polls = agent.status(), set(), [], count()

    def experts():
        return len(glob("artifacts/*/*/artifacts/*/adapter_config.json", root_dir=agent.home))

    def watched(family, condition):
        if next(polls) % 20 == 0:  # Looking at every poll would take a whole core.
            sockets.update(family.sockets())
            trainers[-1].update(family.named("RayTrainWorker"))
        return condition() or family.process.poll() is not None

    # Asked to stop while it trains, and killed while it holds the lock to commit.
    for moment, stop in ((lambda: trainers[-1], SIGTERM), (lambda: experts() > 2, SIGKILL)):
        trainers.append(set())
        with started(command, tmp_path) as killed:
            wait_until(partial(watched, killed, moment), 600)
            folder = Path(killed.named("raylet/raylet")[0].environ()["RAY_TMPDIR"])
            killed.process.send_signal(stop)
            assert killed.process.wait(120) == (1 if stop == SIGTERM else -9)
            if stop == SIGTERM:
                assert killed.json()["error"]["message"] == "Interrupted."
            wait_until(lambda killed=killed: not killed.members(), 60)
            assert not folder.exists()
        assert agent.status() == before
        assert bool(glob("cache/rows/*/*/*", root_dir=agent.home)) == (stop == SIGKILL)

    trainers.append(set())
    with started(command, tmp_path) as last:
        wait_until(partial(watched, last, lambda: False), 600)
        wait_until(lambda: not last.members(), 30)
    assert last.json()["champion"] == 3
    assert [len(each) for each in trainers] == [1, 1, 0]  # The trained expert was not lost.
    assert any(listening for listening, _ in sockets) and beyond_loopback(sockets) == set()
    ours = ("mixed: ", "Warning: ", "Solving", "Answering")
    for log in (killed.err.read_text(), last.err.read_text()):
        assert [line for line in log.splitlines() if not line.startswith(ours)] == []
    assert not list(agent.home.glob("cache/rows/*"))
    assert Agent(home=agent.home).ask("what colour", tiny.png()).answer == "red"


def test_the_demos_data_is_clean(tmp_path):
    for folder in write_demo_data(tmp_path):
        check = Agent(home=tmp_path / "home").check(folder)
        assert (check.test_rows, check.problems, check.warnings) == (30, [], [])
