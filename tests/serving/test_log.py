"""The log's files: faults, bounds, several writers, and reading them back. No model is loaded."""

import asyncio
import errno
import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cfr_ray import NotFoundError, Settings, StorageError
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import question_sample
from cfr_ray.feedback.log import pruning, reading, writer
from cfr_ray.feedback.log.folder import Segment
from cfr_ray.feedback.log.lines import Feedback, models_digest
from cfr_ray.serving.protocol import ApiError, Question, Update
from cfr_ray.serving.request_log import Exchange, RequestLog
from tests import tiny
from tests.data.test_buckets import bucket  # noqa: F401
from tests.processes import wait_until

CFR = {"release": 1, "expert": "a", "via": "head", "scores": {}, "familiarity": 1, "confidence": 1}
UPDATE = Update(0, CFR, "yes", finish_reason="stop", features={"text": np.ones(4)})


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PAUSE_IN_BUCKET", 0)
    logs = []

    def open_log(agent="default", log=tmp_path / "log", **bounds):
        logs.append(RequestLog(agent, Settings(serve={"log": str(log), **bounds})))
        return logs[-1]

    yield open_log
    for log in logs:
        log.writer.close()


def keep(log, text, *images, key=None):
    question = Question((question_sample(text, [Picture("", each) for each in images]),), "auto")
    identity = log.new_id("chatcmpl-", question, UPDATE)
    log.keep(Exchange(identity, "/v1/chat/completions", question, [UPDATE], key))
    return identity


def say(log, identity, **fields):
    log.reply_of(identity)
    line = Feedback(
        format=1, kind="feedback", agent=log.agent, time=time.time(), id=identity, **fields
    )
    asyncio.run(log.keep_feedback(line, None))


def read(log, **options):
    log.writer.flush(20)
    return reading.read_log(log.writer.folder, log.agent, models_digest(Settings()), **options)


def questions(log):
    return [request.question for request in read(log).requests]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_writers_share_a_log_and_an_image_is_stored_once(opened, place, request, tmp_path):
    root = request.getfixturevalue("bucket") / "log" if place == "bucket" else tmp_path / "log"
    first, second, other = opened(log=root), opened(log=root), opened("other", root)
    identity = keep(first, "one", tiny.png())
    say(second, identity, good=True)
    for log in (second, other, first):
        keep(log, "two", tiny.png(), tiny.png("blue"))
        log.writer.flush(20)
    found = read(first)
    assert [each.question for each in found.requests] == ["two", "two", "one"]
    assert [each.id for each in found.feedback] == [identity]
    assert found.warnings == ["Left out 1 requests to another agent, other. Pass --agent other."]
    assert len(first.writer.folder.files("images")) == 2
    assert first.writer.folder.image(found.requests[-1].images[0]).read() == tiny.png()
    with pytest.raises(ApiError, match="No logged reply"):
        other.reply_of(identity)


def test_a_full_disk_is_reported_and_its_torn_line_spoils_no_other(opened, monkeypatch):
    keep(log := opened(), "before")
    log.writer.flush(20)
    real = Path.open

    def half_written(path, mode):
        with real(path, mode) as file:
            file.write(b'{"format":1,"agent":"def')
        return real(Path("/dev/full"), mode, buffering=0)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", half_written)
        identity = keep(log, "lost")
        with pytest.raises(ApiError, match="not stored"):
            say(log, identity, good=True)
    assert log.writer.problems == [f"The log cannot be written: {os.strerror(errno.ENOSPC)}."]
    keep(log, "after")
    assert questions(log) == ["after", "before"]
    assert (log.writer.problems, log.writer.dropped) == ([], 2)
    assert "lines that are cut short" in read(log).warnings[0]


def test_a_stalled_disk_holds_up_no_caller_and_only_so_much_memory(opened, monkeypatch):
    append, freed = Segment.append, threading.Event()
    monkeypatch.setattr(Segment, "append", lambda *given: freed.wait(180) and append(*given))
    monkeypatch.setattr(writer, "_STALL_SECONDS", 0.05)
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 50_000)
    keep(log := opened(), "first")
    assert "too slow" in wait_until(lambda: log.writer.problems, pause=0.01)[0]
    for _ in range(19):
        keep(log, "more")
    assert log.writer.dropped == 14
    freed.set()
    assert len(questions(log)) == 6
    wait_until(lambda: not log.writer.problems, pause=0.01)


def test_the_size_bound_counts_images_and_keeps_those_that_are_still_shown(opened, tmp_path):
    (notes := tmp_path / "log/images/notes.txt").parent.mkdir(parents=True)
    notes.write_text("not ours")
    log = opened(log_gb=40e-6)
    for number in range(100):
        keep(log, f"{number}", tiny.png(seed=-1), tiny.png(seed=number))
    log.writer.close()
    files = [file for file in (tmp_path / "log").glob("*/*") if file != notes]
    assert 30_000 < sum(file.stat().st_size for file in files) <= 40_000 and notes.exists()
    kept = read(log).requests
    assert [each.question for each in kept] == [f"{99 - n}" for n in range(len(kept))]
    assert all(log.writer.folder.image(name).is_file() for each in kept for name in each.images)


def test_an_idle_server_deletes_what_is_older_than_its_days(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PRUNE_SECONDS", 0.05)
    log = opened(log_days=1)
    say(log, identity := keep(log, "soon gone", tiny.png()), good=False)
    assert len([*(tmp_path / "log").glob("*/*")]) == 3
    next_day = SimpleNamespace(**vars(time) | {"time": lambda: time.time() + 86400 + 2})
    for module in (writer, pruning):
        monkeypatch.setattr(module, "time", next_day)
    wait_until(lambda: not [*(tmp_path / "log").glob("*/*")])
    with pytest.raises(ApiError, match="has left the log"):
        log.reply_of(identity)


def test_no_key_is_kept(opened, monkeypatch):
    monkeypatch.setenv("CFR_UPSTREAM_KEY", "sk-upstream")
    keep(log := opened(), "is key, my monkey or xsk-upstream1 right?", key="key")
    assert questions(log) == ["is [key], my monkey or x[key]1 right?"]


def test_beyond_the_newest_requests_only_those_with_feedback_are_read(opened, monkeypatch):
    monkeypatch.setattr(writer, "_SEGMENT_BYTES", 1)
    monkeypatch.setattr(reading, "MOST_REQUESTS", 2)
    log = opened()
    oldest, *_ = [keep(log, text) for text in "abcd"]
    say(log, oldest, answer="no")
    found = read(log)
    assert [[r.question for r in each] for each in (found.requests, found.older)] == [
        ["d", "c"],
        ["a"],
    ]
    assert "Read the newest 2 requests" in found.warnings[0]
    assert read(log, since=time.time() + 2) == reading.Log()


def test_format_1_is_read_with_unknown_keys_and_a_newer_format_is_refused(opened, tmp_path):
    line = json.loads(
        '{"format": 1, "kind": "request", "agent": "default", "time": 5, "id": "x", "path": "/",'
        '"model": "auto", "turns": [{"role": "user", "parts": ["hi"]}], "release": 1, "expert":'
        'null, "via": "base", "scores": {}, "familiarity": 0, "confidence": null, "answer": "a",'
        '"finish_reason": "stop", "models": "", "features": {"text": "ADwAwA=="}, "new": 1}'
    ) | {"models": models_digest(Settings())}
    (log := opened(log_days=1e5)).writer.close()
    (file := tmp_path / "log/requests/20260101T000000.000000Z-0123abcd.jsonl").parent.mkdir()
    file.write_text(json.dumps(line))
    assert read(log).requests[0].views()["text"].tolist() == [1, -2]
    file.write_text('{"format": 3}')
    with pytest.raises(StorageError, match="line 1 has format 3"):
        read(log)
    (tmp_path / "log").rename(tmp_path / "moved")
    with pytest.raises(NotFoundError, match="is not a log"):
        read(log)
