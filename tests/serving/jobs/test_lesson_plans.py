"""When the log's rows make a job, and how the log is followed."""

from pathlib import Path

import numpy as np
import pytest

from cfr_ray.config.settings import Settings
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.running_calibration import recalibrated
from cfr_ray.serving.jobs.records import Job, JobRequest
from cfr_ray.serving.lessons import log_index
from cfr_ray.serving.lessons.log_index import Answered, LogIndex, short_answer, teachers_answer
from cfr_ray.serving.lessons.planning import Pace, Task
from tests.serving.jobs.taught import TaughtLog


def plan_for(answers, jobs=()):
    rows = [Answered(n + 1, str(n), bytes(n), short_answer(a), None) for n, a in enumerate(answers)]
    return Task("task", None, Settings(), rows, (), {}, jobs).plan(Pace())


@pytest.mark.parametrize(
    ("answer", "kind", "rows"),
    [
        (lambda n: f"intent_{n % 60}", "head", 100),
        (lambda n: f'{{"urgent": {n % 3}}}', "head", 100),
        (lambda n: f'{{"total": {n}}}', "lora", 500),
        (lambda n: f"Your parcel {n} will come on Monday.", "lora", 500),
        (lambda n: f"<tool_call>\n{n % 2}\n</tool_call>", "lora", 500),
    ],
)
def test_answers_that_repeat_get_a_head_soon_and_others_a_lora_later(answer, kind, rows):
    assert plan_for(map(answer, range(rows - 1))) is None
    plan = plan_for(map(answer, range(rows)))
    assert (plan.kind, len(plan.answers)) == (kind, rows)


def test_a_job_that_keeps_failing_is_tried_with_all_rows_and_ever_more_rarely():
    jobs, sizes = [], []
    for count in range(50, 1001, 50):
        if plan := plan_for(["yes", "no"] * (count // 2), jobs):
            request = JobRequest(domain="task", data="", lesson=plan.lesson)
            jobs.append(Job(id="", request=request, status="failed"))
            sizes.append(len(plan.answers))
    assert sizes == [100, 200, 400, 800]


def test_each_line_is_read_once_and_a_rewritten_file_afresh(tmp_path, monkeypatch):
    log, parsed, parse = TaughtLog(tmp_path), [], log_index.parse_line
    monkeypatch.setattr(log_index, "parse_line", lambda *a: parsed.append(a) or parse(*a))
    index, file = LogIndex(log.folder, "default"), Path(log.segment.location.path)
    for number in range(20):
        log.answer(f"question {number}", str(number))
        whole = file.read_bytes()
        file.write_bytes(whole[:-9])
        assert not index.refresh()
        file.write_bytes(whole)
        assert index.refresh()
    assert len(parsed) == 20
    file.write_bytes(whole.partition(b"\n")[2])
    log.teach({"20": "a {}", "21": "b {}"}, [0])
    index.refresh()
    assert [each.answer for each in index.answers()["bank"]] == [*map(str, range(1, 22))]


def test_a_tool_call_is_learned_unless_its_arguments_are_broken(tmp_path):
    def answer(arguments):
        calls = [{"name": "find", "arguments": arguments}]
        return teachers_answer(log.answer("q", "", calls=calls, finish_reason="tool_calls"))

    log = TaughtLog(tmp_path)
    assert '{"name": "find", "arguments": {"id": 7}}' in answer('{"id":7}')
    assert answer('{"id":') is None


def test_a_batch_of_only_hard_rows_leaves_sure_answers_calibrated():
    random, true, files = np.random.default_rng(0), Calibration(4.0, -1.0), {}
    for rows, widest in ((600, 1.5), (300, 0.1), (300, 0.1)):
        leads = random.uniform(0, widest, rows)
        marks = random.random(rows) < [true.chance(lead) for lead in leads]
        fitted, files = recalibrated(files, np.stack([leads, np.ones(rows), marks], 1))
    for lead in (0.05, 0.5, 1.0):
        assert fitted.chance(lead, 1) == pytest.approx(true.chance(lead), abs=0.05)
