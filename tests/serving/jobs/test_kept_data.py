"""What the queue keeps on disk: its limits, and a person's requests among it."""

import openai
import pytest

from cfr_ray import InputError
from cfr_ray.serving.jobs import file_routes
from tests import tiny
from tests.serving.jobs.uploads import BANK, Held, labelled, upload
from tests.serving.local import serving


def test_a_keys_unused_files_have_a_limit_that_spares_other_keys(empty, monkeypatch):
    keys, rows = [empty.add_key(name, scopes="learn").key for name in "ab"], labelled(BANK)
    monkeypatch.setattr(file_routes, "MAX_KEPT_BYTES", 2 * len(rows))
    with serving(empty, learn=True) as server:
        own, other = (server.openai.with_options(api_key=key) for key in keys)
        first, _ = upload(own, rows), upload(own, rows)
        with pytest.raises(openai.BadRequestError, match="Delete some"):
            upload(own, rows)
        upload(other, rows)
        own.files.delete(first)
        upload(own, rows)
        monkeypatch.setattr(file_routes, "MAX_KEPT_FILES", 1)
        with pytest.raises(openai.BadRequestError, match="Delete some"):
            upload(other, rows)


def test_erasing_waits_for_a_job_from_the_inbox_that_holds_the_persons_rows(empty, tmp_path):
    (file := tmp_path / "bank.jsonl").write_bytes(labelled(BANK))
    empty.learn(f"bank={file}")
    log, out = tmp_path / "log", tmp_path / "erased"
    with serving(empty, learn=True, log=str(log), runner=Held()) as server:
        create = server.openai.chat.completions.create
        reply = create(model="bank", messages=tiny.user("the machine ate my card"), user="ann")
        create(model="bank", messages=tiny.user("what is my balance"), user="bob")
        said = {"id": reply.id, "answer": "loan", "expert": "bank"}
        server.http.post("/v1/feedback", json=said).raise_for_status()
        server.http.post("/v1/learning/corrections", json={"domain": "bank"}).raise_for_status()
        (job,) = server.jobs.jobs()
        with pytest.raises(InputError, match=job.id):
            empty.erase_user(log, "ann", out=out)
        assert empty.erase_user(log, "bob", out=out).requests == 1
        server.jobs.cancel(job.id)
        server.jobs.wait(job.id, 120)
        assert empty.erase_user(log, "ann", out=out).requests == 1
