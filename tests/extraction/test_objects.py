import json
import math
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from cfr_ray.evaluation.fields import field_accuracies
from cfr_ray.evaluation.scorers import Scorer, best_match
from cfr_ray.extraction.evidence import field_evidence
from cfr_ray.extraction.leaves import leaves, object_in, spelled
from cfr_ray.extraction.schema import for_input, in_schemas_order, merged, schema_of
from cfr_ray.inference.constraint import Constraint

KEYS = st.sampled_from(["a", "b", "c", 'd": e'])
SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.text('x é"\\:,}', max_size=3)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v), max_leaves=8
)
OBJECTS = st.dictionaries(KEYS, VALUES)


def score(answer, reference):
    return Scorer("fields")(json.dumps(answer), [json.dumps(reference)])


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return (
        [shuffled(v, chance) for v in chance.sample(value, len(value))]
        if isinstance(value, list)
        else value
    )


def inferred(pairs):
    schema = None
    for answer, source in pairs:
        own = schema_of(answer, source)
        schema = merged(schema, own) if schema else own
    return json.loads(json.dumps(schema))


def fits(schema, text, source=""):
    matcher = Constraint.of_expert(json.dumps(schema), source).byte_matcher()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@given(st.dictionaries(KEYS, SCALARS | st.lists(st.dictionaries(KEYS, SCALARS), max_size=3)))
def test_the_order_of_keys_and_items_makes_no_difference(value):
    assert score(shuffled(value, random.Random(0)), value) == 1


@given(*[st.dictionaries(KEYS, st.integers(0, 2), min_size=1)] * 2)
def test_the_score_of_flat_objects_is_scikit_learns_f1(answer, reference):
    binary = MultiLabelBinarizer().fit_transform(
        [answer.items(), reference.items(), [("x", 0), ("y", 0)]]
    )
    assert score(answer, reference) == pytest.approx(f1_score(binary[1], binary[0]))


def test_line_items_are_matched_to_each_other_and_each_field_has_its_accuracy():
    wanted = {"total": 4.5, "tax": None, "items": [{"n": "tea", "p": "1"}, {"n": "jam", "p": "2"}]}
    answer = (
        '{"items": [{"n": "Jam", "p": "1"}, {"n": "tea", "p": "1"}, {"n": "oil"}], "total": 4.50}'
    )
    match = best_match(answer, [json.dumps(wanted)])
    assert match.f1 == pytest.approx(2 * 4 / (6 + 5))
    assert [spelled(path) for path, right in match.given.items() if not right] == [
        "items[0].p",
        "items[2].n",
    ]
    unread = best_match("no JSON", ['{"total": 1}'])
    assert unread.f1 == Scorer("fields")("", ["{}"]) == 0 and score({}, {}) == 1
    expected = {"items[].n": pytest.approx(200 / 3), "items[].p": 50, "total": 50}
    assert field_accuracies([match, unread]) == expected
    assert score({"a": True}, {"a": 1}) == score({"a": "1"}, {"a": 1}) == 0


@given(st.lists(OBJECTS, min_size=1, max_size=4))
def test_every_training_answer_fits_the_inferred_schema_and_can_be_generated(answers):
    schema = inferred((answer, "") for answer in answers)
    for answer in answers:
        jsonschema.validate(answer, for_input(schema, ""))
        ordered = in_schemas_order(json.dumps(answer, ensure_ascii=False), schema)
        assert json.loads(ordered) == answer and fits(schema, ordered)
    assert not fits(schema, '{"other": 1}')


def test_a_field_is_required_only_if_every_row_had_it_and_a_copied_one_is_a_span():
    schema = inferred(
        ({"who": f"Ann{n} Lee", "mood": "good"} | ({"age": n} if n % 2 else {}), f"Hi, Ann{n} Lee!")
        for n in range(40)
    )
    source = "This is Bo O'Neil, 31."
    assert fits(schema, '{"who": "Bo O\'Neil", "mood": "bad"}', source)
    assert not fits(schema, '{"who": "Ann Lee", "mood": "bad"}', source)
    assert not fits(schema, '{"who": "Bo"}', source)
    assert fits(schema, '{"who": "Ann Lee", "mood": "bad"}', "word " * 20_000)  # Too long to list.
    text, stored = '{"who": "Ann", "mood": "good"}', json.dumps(schema)
    absent, present = (field_evidence(text, [], stored, each) for each in (source, "ann"))
    assert absent["who"] < present["who"] and absent["mood"] == present["mood"]


@given(OBJECTS, st.sampled_from([None, 1]))
def test_a_doubtful_token_lowers_the_evidence_of_its_own_leaf_alone(value, indent):
    text = json.dumps(value | {"last": {"x": 7, "y": 8}}, indent=indent)
    tokens = [
        (
            at + 1,
            math.log(0.5) if text[at : at + 2] in ("7,",) and at > text.index('"last"') else 0.0,
        )
        for at in range(len(text))
    ]
    evidence = field_evidence(text, tokens, '{"type": ["object"]}', "")
    assert list(evidence) == [spelled(path) for path, _ in leaves(object_in(text))]
    assert [path for path, each in evidence.items() if each < 9] == ["last.x"]
