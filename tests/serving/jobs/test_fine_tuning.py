"""Files and jobs through the unchanged openai client."""

import shutil

import openai
import pytest
from openai.types import FileDeleted, FileObject
from openai.types.fine_tuning import FineTuningJobEvent

from cfr_ray import Agent
from cfr_ray.serving.jobs import form
from tests import tiny
from tests.serving.jobs.uploads import (
    BANK,
    KITCHEN,
    Held,
    chat,
    create,
    ended,
    jsonl,
    labelled,
    reaching,
    told,
    upload,
    zipped,
)
from tests.serving.local import serving

LEARNING = {"learn": True, "poll_seconds": 0.1}


def answer(client, model, text):
    reply = client.chat.completions.create(model=model, messages=tiny.user(text))
    return reply.choices[0].message.content


def client_for(server, key):
    return server.openai.with_options(api_key=key)


def test_a_script_for_openai_teaches_an_empty_agent_and_extends_the_domain(empty):
    with serving(empty, **LEARNING) as server:
        client, jobs = server.openai, server.openai.fine_tuning.jobs
        asked = {"n_epochs": 2, "batch_size": 3, "learning_rate_multiplier": 2.0}
        job = create(
            client,
            "bank",
            labelled(BANK),
            validation_file=upload(client, labelled(BANK, range(5, 7)), "valid.jsonl"),
            method={"type": "supervised", "supervised": {"hyperparameters": asked}},
            seed=7,
            metadata={"team": "cards"},
            integrations=[{"type": "wandb", "wandb": {"project": "x"}}],
        )
        job = ended(client, job)
        assert (job.status, job.model, job.seed) == ("succeeded", "gpt-4o-mini", 7), job.error
        assert answer(client, job.fine_tuned_model, "my credit card is lost") == "card"
        assert job.method.supervised.hyperparameters.model_dump() == asked
        head = server.jobs.registry.head().manifest
        train = head.domain("bank").trainings[0].settings.train
        assert (train.epochs, train.batch_size, train.seed) == (2, 3, 7)
        assert train.learning_rate == 2 * head.defaults.train.learning_rate
        assert head.domain("bank").score.rows == 6

        events = server.http.get(f"/v1/fine_tuning/jobs/{job.id}/events?limit=99").json()["data"]
        ids = [FineTuningJobEvent.model_validate(each, strict=True).id for each in events]
        assert [each.id for each in jobs.list_events(job.id, limit=2)] == ids
        for words in ("this agent's backbone", "integrations", "did not apply", "succeeded"):
            assert words in told(client, job)
        assert client.files.list().data == []
        assert not [*empty.home.glob("jobs/**/*train*")]

        more = labelled({"open": "are your doors open on Sunday {}"})
        own = {"settings": {"expert.closed": False}}
        second = ended(client, create(client, None, more, model="bank", extra_body=own))
        assert answer(client, second.fine_tuned_model, "are the doors open on Sunday") == "open"
        assert server.jobs.registry.head().manifest.defaults == head.defaults
        assert [each.id for each in jobs.list(limit=1)] == [second.id, job.id]
        assert [each.id for each in jobs.list(metadata={"team": "cards"})] == [job.id]
        with pytest.raises(openai.BadRequestError, match="bank exists already"):
            create(client, "bank", more)


def test_a_job_that_fails_its_review_is_not_built_on(empty):
    with serving(empty, keep_files=True, **LEARNING) as server:
        client = server.openai
        swapped = {"card": BANK["loan"], "balance": BANK["card"], "loan": BANK["balance"]}
        tests = upload(client, labelled(swapped, range(5, 7)))
        failed = ended(client, create(client, "bank", labelled(BANK), validation_file=tests))
        assert (failed.status, failed.fine_tuned_model) == ("failed", None)
        assert failed.error.code == "failed_review"
        assert "bank has 0.0% right" in failed.error.message
        assert ended(client, create(client, "kitchen", labelled(KITCHEN))).status == "succeeded"
        assert [domain.name for domain in empty.status(release="challenger").domains] == ["kitchen"]

        assert len(client.files.list().data) == 3
        client.files.delete(tests)
        assert not server.jobs.store.upload(failed.id).exists()


def test_a_waiting_job_has_its_rows_checked_at_once_and_jobs_can_be_cancelled(empty):
    with serving(empty, runner=(held := Held()), **LEARNING) as server:
        client, jobs = server.openai, server.openai.fine_tuning.jobs
        first = reaching(client, create(client, "bank", labelled(BANK)), "running")
        bad = ended(client, create(client, "bad", jsonl([chat("a", "b")]) + b"{oops\n"))
        assert (bad.error.code, bad.error.param) == ("bad_data", "training_file")
        assert "training/train.jsonl row 2" in bad.error.message
        assert "skip_bad_rows" in bad.error.message
        assert str(empty.home.parent) not in bad.error.message + told(client, bad)

        second = reaching(client, create(client, "kitchen", labelled(KITCHEN)), "queued")
        assert [jobs.cancel(each.id).status for each in (second, first)] == ["cancelled"] * 2
        assert held.started == [first.id]
        assert client.files.list().data == []
        with pytest.raises(openai.BadRequestError, match="has failed already"):
            jobs.cancel(bad.id)


def test_a_key_with_domains_finds_no_trace_of_the_others(empty):
    cook = empty.add_key("cook", scopes="ask,learn", domains="kitchen").key
    asker = empty.add_key("asker", scopes="ask").key
    with serving(empty, key="admin", **LEARNING) as server:
        admin, own = server.openai, client_for(server, cook)
        tests = upload(admin, labelled(BANK, range(5, 7)))
        theirs = ended(admin, create(admin, "bank", labelled(BANK), validation_file=tests))
        file = upload(admin, labelled(BANK))
        assert own.files.list().data == own.fine_tuning.jobs.list().data == []
        for call in (own.files.retrieve, own.files.content, own.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(file)
        for name in ("retrieve", "cancel", "list_events"):
            with pytest.raises(openai.NotFoundError):
                getattr(own.fine_tuning.jobs, name)(theirs.id)
        with pytest.raises(openai.BadRequestError, match="No file has the id"):
            own.fine_tuning.jobs.create(model="x", suffix="kitchen", training_file=file)
        refusals = set()
        for name in ("bank", "nothing"):
            with pytest.raises(openai.PermissionDeniedError) as refusal:
                create(own, name, labelled(KITCHEN), model=name)
            refusals.add(refusal.value.message)
        assert len(refusals) == 1
        with pytest.raises(openai.PermissionDeniedError):
            client_for(server, asker).files.list()

        # These rows take the other domain's test rows, so the review names that domain.
        same = labelled({f"not {label}": text for label, text in BANK.items()}, range(5, 7))
        job = ended(own, create(own, "kitchen", same))
        assert "bank fell" in ended(admin, job).error.message
        assert job.status == "failed"
        assert "bank" not in job.model_dump_json() + told(own, job)


def test_a_zip_of_class_folders_is_learned(empty):
    colours = ("red", "blue")
    members = {f"pets/{c}/{n}.png": tiny.png(c, n) for c in colours for n in range(4)}
    with serving(empty, **LEARNING) as server:
        own = {"settings": {"data.question": "what colour"}}
        job = create(server.openai, "pets", zipped(members), "pets.zip", extra_body=own)
        assert ended(server.openai, job).status == "succeeded", told(server.openai, job)
    assert [domain.rows for domain in empty.status().domains] == [8]


@pytest.fixture(scope="module")
def idle(empty_home, tmp_path_factory):
    home = shutil.copytree(empty_home, tmp_path_factory.mktemp("idle") / "home")
    with serving(Agent(home=home), learn=True) as server:
        yield server
        assert server.jobs.jobs() == []


def test_files_are_stored_listed_and_deleted(idle, monkeypatch):
    client, content = idle.openai, b"\r\n--" + bytes(range(256)) * 5000
    created = client.files.with_raw_response.create(file=("é.csv", content), purpose="fine-tune")
    file = FileObject.model_validate(created.http_response.json(), strict=True)
    assert (file.filename, file.bytes) == ("é.csv", len(content))
    assert client.files.wait_for_processing(file.id).id == file.id
    assert client.files.content(file.id).read() == content
    unnamed = client.files.create(file=b"{}", purpose="fine-tune")
    assert [each.id for each in client.files.list(limit=1)][:2] == [unnamed.id, file.id]
    assert FileDeleted.model_validate(idle.http.delete(f"/v1/files/{file.id}").json()).deleted
    at_once = {"anchor": "created_at", "seconds": 0}
    expired = client.files.create(file=b"{}", purpose="fine-tune", expires_after=at_once)
    for gone in (file.id, expired.id, "..%2Fjobs"):
        assert idle.http.get(f"/v1/files/{gone}").status_code == 404

    folders = sorted(idle.jobs.store.root.glob("files/*"))
    monkeypatch.setattr(form, "MAX_FILE_BYTES", 1000)
    for name, data, purpose, cause in (
        ("a.csv", b"x" * 1001, "fine-tune", "The file is over"),
        ("a.exe", b"x", "fine-tune", "not a data file"),
        ("a.csv", b"", "fine-tune", "empty"),
        ("a.csv", b"x", "batch", "purpose"),
    ):
        with pytest.raises(openai.APIStatusError, match=cause):
            client.files.create(file=(name, data), purpose=purpose)
    assert sorted(idle.jobs.store.root.glob("files/*")) == folders


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"method": {"type": "dpo", "dpo": {}}}, "dpo is not supported"),
        ({"method": {"type": "reinforcement"}}, "reinforcement is not supported"),
        ({"hyperparameters": {"beta": 0.1}}, "hyperparameters.beta is not supported"),
        ({"hyperparameters": {"n_epochs": 0}}, "n_epochs"),
        ({"validation_file": "file-x"}, "validation_file: No file"),
        ({"suffix": "my model"}, "suffix: it names the domain"),
        ({"colour": "red"}, "colour is not supported"),
        ({"settings": {"cache.dir": "elsewhere"}}, "cannot set 'cache.dir'"),
        ({"settings": {"train.epocs": 1}}, "train.epocs"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused_by_name(idle, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(idle.openai, "bank", labelled(BANK), extra_body=fields)
    assert not [*idle.jobs.store.root.glob("jobs/*")]


def test_without_learn_the_routes_say_so(empty):
    with serving(empty) as server, pytest.raises(openai.NotFoundError, match="without --learn"):
        server.openai.files.list()
