"""Wrapped, compressed and remote files, and rows that Python passes."""

import bz2
import gzip
import hashlib
import json
import lzma
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import pandas as pd
import pytest

from cfr_ray import InputError
from cfr_ray.data.containers import compression
from cfr_ray.results import Check
from tests import tiny

ROWS = [{"question": "One?", "answer": "007"}, {"question": "Two?", "answer": "b"}]
LINES = "\n".join(map(json.dumps, ROWS)).encode()


def read(result):
    assert result.problems == []
    return [{"question": s.question, "answer": s.answer} for s in result.samples]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "content",
    [
        {"17": ROWS[0], "q-2": ROWS[1]},
        {"data": ROWS},
        pd.DataFrame(ROWS).to_dict(),
        pd.DataFrame(ROWS).to_dict("list"),
        {"info": {"year": 2020}, "licenses": [{"name": "x"}], "annotations": ROWS, "version": 2},
    ],
)
def test_json_that_is_one_object(tmp_path, check, content, indent):
    (tmp_path / "train.json").write_text(json.dumps(content, indent=indent))
    assert read(check(tmp_path)) == ROWS


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, check, suffix, module):
    (tmp_path / f"train.jsonl.{suffix}").write_bytes(module.compress(LINES))
    assert read(check(tmp_path)) == ROWS
    (tmp_path / f"train.jsonl.{suffix}").write_bytes(module.compress(LINES)[:-12])
    assert "unreadable file" in check(tmp_path).problems[0]


def test_a_zipped_table(tmp_path, check):
    pd.DataFrame(ROWS).to_csv(tmp_path / "train.csv.zip")
    assert read(check(tmp_path)) == ROWS
    with zipfile.ZipFile(tmp_path / "train.csv.zip", "a") as archive:
        archive.writestr("more.csv", "")
    assert "the archive holds 2" in check(tmp_path).problems[0]


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, check, monkeypatch):
    monkeypatch.setattr(compression, "ALWAYS_ALLOWED", 0)
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(b" " * 2**22))
    assert "packed too tightly" in check(tmp_path).problems[0]


@pytest.fixture
def pictured():
    """Images under an unusual name, and answers that are stored as numbers."""
    columns = {"question": ["One?", "Two?"], "label": [0, 1], "scan": [tiny.picture("red", 0)] * 2}
    labels = datasets.ClassLabel(names=["007", "b"])
    return datasets.Dataset.from_dict(columns).cast_column("label", labels)


def test_what_save_to_disk_writes(tmp_path, check, pictured):
    pictured.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=pictured, dev=pictured.take(1)).save_to_disk(tmp_path / "two")
    for name, test_rows in [("one", 0), ("two", 1)]:
        result = check(tmp_path / name)
        assert (read(result), result.test_rows, result.samples[1].images) == (ROWS, test_rows, 1)


def test_rows_from_python(check, pictured):
    dicts = [row | {"scan": tiny.picture("red", 0)} for row in ROWS]
    backwards = pictured.select([1, 0])
    for rows in (dicts, iter(dicts), pd.DataFrame(dicts), backwards.select([1, 0]), {"a": dicts}):
        result = check(rows)
        assert (read(result), result.samples[1].images) == (ROWS, 1)
    assert check(datasets.DatasetDict(train=pictured, test=pictured.take(1))).test_rows == 1


def test_a_frames_gaps_and_whole_numbers(check):
    frame = pd.DataFrame({"question": ["One?", "Two?"], "answer": [3, None]})
    result = check({"sums": frame})
    assert result.samples[0].answer == "3" and "sums row 2: no answer" in result.problems[0]
    with pytest.raises(InputError, match="row 1: a object is neither"):
        check([{"question": object()}])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, which has the data set acme/bins."""
    files = {"README.md": b"Bins", "en/train.jsonl": LINES, "en/test.jsonl": LINES.split(b"\n")[0]}
    commit = "c" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            body = files.get(path.removeprefix(f"/datasets/acme/bins/resolve/{commit}/"))
            if path.startswith("/api/datasets/acme/bins/tree/"):
                listed = [
                    {"type": "file", "path": p, "size": len(files[p]), "oid": "0"} for p in files
                ]
                body = json.dumps(listed).encode()
            elif path.startswith("/api/datasets/acme/bins"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "acme/bins", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    yield
    server.shutdown()


def test_a_data_set_on_the_hub(hub, tmp_path):
    def check(address):
        command = [sys.executable, "-m", "cfr_ray", "check", address, "--samples", "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        return Check.model_validate_json(done.stdout)

    for address in ("hf://datasets/acme/bins", "hf://datasets/acme/bins@main/en"):
        result = check(address)
        assert (read(result), result.test_rows) == (ROWS, 1)
    assert "the hub refuses to download it" in check("hf://datasets/acme/none").problems[0]
    assert "expected hf://datasets/OWNER/NAME" in check("hf://acme/bins").problems[0]
