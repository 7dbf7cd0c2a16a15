"""A log that a teacher has filled, and a learner on it, with no server."""

import time
from contextlib import contextmanager

from cfr_ray.data.location import Location
from cfr_ray.feedback.log import lines
from cfr_ray.feedback.log.folder import FEEDBACK, REQUESTS, LogFolder, Segment
from cfr_ray.feedback.log.reply_id import new_id
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.lessons.learner import Learner
from cfr_ray.serving.lessons.planning import Pace
from tests.serving.local import InThisProcess

PACE = Pace(fewest_for_a_head=24, most_for_a_head=24, fewest_for_a_lora=20)


class TaughtLog:
    def __init__(self, path, models=""):
        self.folder, self._models = LogFolder(Location.of(path)), models
        self.folder.create()
        self.segment = Segment(self.folder, REQUESTS)

    def answer(self, question, answer, task="bank", **fields):
        line = {
            "format": lines.TEACHER_FORMAT,
            "kind": "request",
            "agent": "default",
            "time": time.time(),
            "id": new_id("chatcmpl-", "default", 1, 1),
            "path": "/v1/chat/completions",
            "model": f"{task}.v1",
            "turns": [{"role": "user", "parts": [question]}],
            "release": 1,
            "expert": None,
            "via": "teacher",
            "scores": {},
            "familiarity": 0,
            "confidence": None,
            "answer": answer,
            "finish_reason": "stop",
            "models": self._models,
            "features": {},
            "takeover": {"task": task, "decision": "hand_over"},
        }
        self.segment.append(lines.dump_line(made := lines.LoggedRequest(**line | fields)))
        return made

    def teach(self, topics, numbers, **fields):
        pairs = ((text.format(n), label) for n in numbers for label, text in topics.items())
        return [self.answer(*pair, **fields) for pair in pairs]

    def feedback(self, line, **said):
        about = {"agent": "default", "time": time.time(), "id": line.id}
        said = lines.Feedback(format=lines.FORMAT, kind="feedback", **about, **said)
        Segment(self.folder, FEEDBACK).append(lines.dump_line(said))


@contextmanager
def queue_of(agent):
    home = Home(agent.home)
    settings = Registry(home, agent.name).head().manifest.settings
    jobs = JobQueue(home, agent.name, settings, InThisProcess(), InThisProcess())
    jobs.start()
    try:
        yield jobs
    finally:
        jobs.close()


def learn_from(agent, log, outdated=None):
    """Do what a server that has just started does. Return the jobs that it made, oldest first."""
    with queue_of(agent) as jobs:
        before = {job.id for job in jobs.jobs()}
        Learner(jobs, log.folder, lambda task: outdated or {}, PACE).catch_up()
        return [job for job in jobs.store.all() if job.id not in before]
