"""Every leaf of a row is used or reported, at any depth."""

import copy
import csv
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from tests.data.test_layouts import CASES, NAMES
from tests.data.test_tool_use import FORMATS

QA = {"question": "Which?", "answer": "oak"}
PICTURED = [{"type": "image_url", "image_url": {"url": "red.png"}}, {"type": "text", "text": "?"}]
CONTROLS = [{"from_name": name, "value": {"choices": ["oak"]}} for name in ("kind", "age")]
ROWS = [
    *(fields for _, fields in CASES),
    *({key: turns, **tools} for key, turns, tools in FORMATS.values()),
    {"messages": [{"role": "user", "content": PICTURED}, {"role": "assistant", "content": "oak"}]},
    {"data": {"text": "Which?"}, "annotations": [{"result": CONTROLS}]},
    QA | {"image": [{"path": "red.png"}], "system": {"role": "system", "content": "Be brief."}},
    QA | {"views": {"front": {"url": "red.png"}, "back": "blue.png"}},
    QA | {"choices": [{"label": "A", "text": "oak"}, {"label": "B", "text": "ash"}]},
    QA | {"answer": {"total": "4.50", "items": [{"name": "tea"}]}},
    {"question": "Which?", "answers": [{"answer": "oak", "answer_confidence": "yes"}]},
    {"question": "Which?", "ground_truth": {"gt_parse": {"kind": "oak"}}},
]
ROWS = json.loads(json.dumps(ROWS))  # So that no two places share an object.
MARK = "zq7mark"
EXAMPLES = settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])


def objects(value, path=()):
    if isinstance(value, dict):
        yield path, value
        for key, each in value.items():
            yield from objects(each, (*path, key))
    elif isinstance(value, list):
        for each in value:
            yield from objects(each, path)


def read(save, row, *, as_cells):
    """Return what the model is given, and everything that the user is told."""
    file = save(row)
    if as_cells:
        with (file := file.with_suffix(".csv")).open("w") as out:
            cells = [v if isinstance(v, str) else json.dumps(v) for v in row.values()]
            csv.writer(out).writerows([row, cells])
    checker = Checker(DataSettings())
    samples = checker.domain(find_files(Location.of(file)))[0]
    given = [(s.turns, s.answers, s.tools, [p.name for p in s.images]) for s in samples]
    return repr(given), checker.usage.ignored, checker.problems


def is_reported(path, ignored):
    """By its own name, or by that of a key that holds it."""
    return any(name.rpartition(".")[2] in path for name in ignored)


@EXAMPLES
@given(st.data(), NAMES, st.booleans())
def test_a_key_added_at_any_depth_is_used_or_reported(save, data, name, as_cells):
    row = copy.deepcopy(data.draw(st.sampled_from(ROWS)))
    path, inner = data.draw(st.sampled_from([*objects(row)]))
    name = f"{name.strip()}2"
    inner[name] = data.draw(st.sampled_from([MARK, [MARK], {"deeper": MARK}]))
    given, ignored, problems = read(save, row, as_cells=as_cells)
    assert MARK in given or is_reported((*path, name), ignored) or problems


@EXAMPLES
@given(st.data(), st.booleans())
def test_a_key_renamed_at_any_depth_changes_nothing_or_is_reported(save, data, as_cells):
    row = copy.deepcopy(data.draw(st.sampled_from(ROWS)))
    before, _, _ = read(save, row, as_cells=as_cells)
    path, inner = data.draw(st.sampled_from([each for each in objects(row) if each[1]]))
    old = data.draw(st.sampled_from(list(inner)))
    items = [(MARK if key == old else key, value) for key, value in inner.items()]
    inner.clear()
    inner.update(items)
    after, ignored, problems = read(save, row, as_cells=as_cells)
    assert after == before or MARK in after or is_reported((*path, MARK), ignored) or problems
