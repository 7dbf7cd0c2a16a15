"""An upload's rows, and the entries of its zip, reach nothing outside it."""

import gzip
import io
import json
import stat
import zipfile

import pytest

from cfr_ray import DataError
from cfr_ray.config.settings import DataSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.containers import compression
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import UPLOAD_FOLDER, Location
from cfr_ray.serving.jobs import unpacking
from tests import tiny
from tests.serving.jobs.uploads import jsonl, zipped


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret.png").write_bytes(tiny.png("blue"))
    return tmp_path / "secret.png"


def read(tmp_path, content, name="rows.jsonl", top=UPLOAD_FOLDER, **settings):
    (tmp_path / top).mkdir()
    (file := tmp_path / f"{top}.content").write_bytes(content)
    data = unpacking.place(file, name, tmp_path / top / "training")
    checker = Checker(DataSettings(**settings))
    return [*checker.domain(find_files(Location.of(data)))[0]], "\n".join(checker.problems.texts())


def rows_naming(path):
    parts = [{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": path}}]
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": "a"}]
    return {
        "column": {"question": "q", "image": path, "answer": "a"},
        "object": {"question": "q", "image": {"bytes": None, "path": path}, "answer": "a"},
        "part": {"messages": turns},
        "link": {"question": f"q ![]({path})", "answer": "a"},
    }


@pytest.mark.parametrize("kind", rows_naming(""))
@pytest.mark.parametrize(
    "path", ["{}", "file://{}", "../../secret.png", "..\\..\\secret.png", "../../secret"]
)
def test_a_row_cannot_read_an_image_that_the_same_row_reads_elsewhere(tmp_path, secret, kind, path):
    content = jsonl([rows_naming(path.format(secret))[kind]])
    assert read(tmp_path, content, top="plain")[0][0].images
    samples, problems = read(tmp_path, content)
    assert not any(sample.images for sample in samples)
    assert kind == "link" or "row 1: image outside the upload" in problems


@pytest.mark.parametrize("path", ["s3://bucket/a.png", "hf://datasets/a/b/c.png", "http://x/a.png"])
def test_a_row_opens_no_address(tmp_path, monkeypatch, path):
    monkeypatch.setattr("cfr_ray.data.location._file_system", pytest.fail)
    assert "outside the upload" in read(tmp_path, jsonl([rows_naming(path)["column"]]))[1]


def test_neither_a_setting_nor_another_upload_leads_outside(tmp_path, secret):
    other = tmp_path / "other" / UPLOAD_FOLDER
    other.mkdir(parents=True)
    rows = [rows_naming(str(each))["column"] for each in ("secret.png", other / "a.png")]
    (other / "a.png").write_bytes(secret.read_bytes())
    assert read(tmp_path, jsonl(rows), images=str(tmp_path))[0] == []


def test_a_card_above_the_upload_names_no_labels(tmp_path):
    card = {"training": {"features": {"label": {"names": ["private"]}}}}
    card[UPLOAD_FOLDER] = card["plain"] = card["training"]
    (tmp_path / "dataset_infos.json").write_text(json.dumps(card))
    for top, expected in (("plain", "private"), (UPLOAD_FOLDER, "0")):
        file = tmp_path / top / "data" / "rows.jsonl"
        file.parent.mkdir(parents=True)
        file.write_bytes(jsonl([{"question": "q", "label": 0}]))
        (sample,) = Checker(DataSettings()).domain(find_files(Location.of(file)))[0]
        assert sample.answers[0] == expected


def test_a_zip_holds_its_rows_images(tmp_path):
    rows = jsonl([rows_naming("images/a.png")["column"]])
    members = {"set/train.jsonl": rows, "set/images/a.png": tiny.png(), "__MACOSX/x": b""}
    samples, problems = read(tmp_path, zipped(members), "set.zip")
    assert (len(samples[0].images), problems) == (1, "")


def link():
    member = zipfile.ZipInfo("a.png")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped({member: "../../secret.png"})


def packed_by_bzip2():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("train.jsonl", "{}")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped({"../../escaped": "x"}), "points outside"),
        (zipped({"..\\..\\escaped": "x"}), "points outside"),
        (link(), "is a link"),
        (packed_by_bzip2(), "deflate"),
        (zipped({"a": "x", "a/b": "x"}), "same path"),
        (zipped({"a/" * 40 + "b": "x"}), "too long"),
        (zipped({"zeros": bytes(2**21)}), "unpacks to over 1 MiB"),
        (zipped(dict.fromkeys("abc", "x")), "over 2 entries"),
        (b"no zip", "not a readable zip"),
    ],
    ids=range(9),
)
def test_a_harmful_zip_is_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_UPLOAD", 2**20)
    monkeypatch.setattr(unpacking, "MAX_MEMBERS", 2)
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content, "a.zip")
    assert not (tmp_path / "escaped").exists()


def test_an_absolute_path_in_a_zip_is_refused(tmp_path):
    with pytest.raises(DataError, match="points outside"):
        read(tmp_path, zipped({str(tmp_path / "escaped"): "x"}), "a.zip")
    assert not (tmp_path / "escaped").exists()


def test_a_compressed_file_has_the_same_limit_as_a_zip(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MAX_UNPACKED_UPLOAD", 1000)
    assert "too large" in read(tmp_path, gzip.compress(b"\n" * 2000), "rows.jsonl.gz")[1]
