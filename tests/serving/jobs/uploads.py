"""Files as a caller would upload them, and jobs made from them."""

import io
import json
import threading
import zipfile
from contextlib import contextmanager

from openai.types.fine_tuning import FineTuningJob

from cfr_ray.serving.jobs.runners import Running
from cfr_ray.workflows.job.steps import run_step
from tests.processes import wait_until

BANK = {
    "card": "I lost my credit card {}",
    "balance": "how much money is in my account {}",
    "loan": "I want to borrow for a house {}",
}
KITCHEN = {"bake": "how long do I bake bread {}", "boil": "boil an egg in water {}"}


def chat(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def labelled(topics, numbers=range(5)):
    return jsonl(chat(text.format(n), label) for label, text in topics.items() for n in numbers)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def upload(client, content, name="train.jsonl"):
    return client.files.create(file=(name, content), purpose="fine-tune").id


def create(client, suffix, content, name="train.jsonl", model="gpt-4o-mini", **fields):
    file = upload(client, content, name)
    return client.fine_tuning.jobs.create(model=model, suffix=suffix, training_file=file, **fields)


def reaching(client, job, *statuses):
    """Each reply on the way is checked against the client's own type."""

    def reached():
        reply = client.fine_tuning.jobs.with_raw_response.retrieve(job.id)
        now = FineTuningJob.model_validate(reply.http_response.json(), strict=True)
        return now.status in statuses and now

    return wait_until(reached, pause=0.05)


def ended(client, job):
    return reaching(client, job, "succeeded", "failed", "cancelled")


def told(client, job):
    return "\n".join(event.message for event in client.fine_tuning.jobs.list_events(job.id))


class Held:
    """Its jobs run until they are let go. With `learns_first`, the first releases at once."""

    def __init__(self, learns_first=False):
        self.started, self.go, self._learns_first = [], threading.Event(), learns_first

    @contextmanager
    def start(self, store, job, step):
        if self._learns_first and not self.started:
            run_step(store, job.id, step)
            (store.folders.folder(job.id) / f"{step}.json").unlink()
        self.started.append(job.id)
        killed = threading.Event()

        def is_alive():
            if self.go.is_set() and not killed.is_set():
                run_step(store, job.id, step)
                return False
            return not killed.is_set()

        yield Running(is_alive, killed.set)
