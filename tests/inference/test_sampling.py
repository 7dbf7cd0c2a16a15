"""Sampling and constraints, beside transformers' logits processors and jsonschema."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
import torch

from cfr_ray import InputError
from cfr_ray.config.settings import GenerateSettings
from cfr_ray.data.sample import ToolCall
from cfr_ray.inference.batch_sampler import BatchSampler
from cfr_ray.inference.constraint import Constraint
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.sequence import NOT_STRICT, TokenSequence, Vocabulary
from tests import tool_templates
from tests.inference.conftest import expert_set_of, routed
from tests.plain import Plain

NONE = expert_set_of({})
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
SCHEMAS = [
    {"type": "object"},
    NODE | {"required": ["next"]},
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "minLength": 12},
            "kind": {"enum": ["café", "猫", 'a "b"']},
            "mail": {"type": "string", "pattern": r"^[a-z]+@[a-z]+\.com$"},
            "day": {"type": "string", "format": "date"},
            "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            "box": {"type": "array", "items": {"type": "integer", "minimum": 1000}, "minItems": 4},
            "sure": {"type": "boolean"},
        },
        "required": ["name", "kind", "mail", "day", "share", "box", "sure"],
        "additionalProperties": False,
    },
]


def openais_penalties(start, presence, frequency):
    def penalise(ids, scores):
        counts = torch.bincount(ids[0, start:], minlength=scores.shape[1])
        return scores - frequency * counts - presence * (counts > 0)

    return [penalise]


def test_penalties_and_biases_give_the_answers_of_plain_generate(engine, llava):
    plain = Plain(llava)
    inputs = plain.inputs("what colour")
    start = inputs["input_ids"].shape[1]
    cases = [
        ({}, {}),
        ({"repetition_penalty": 0.7}, {"repetition_penalty": 0.7}),
        ({"logit_bias": ((70, 3.0), (71, 2.5))}, {"sequence_bias": [[[70], 3.0], [[71], 2.5]]}),
        ({"presence_penalty": -2.0}, {"logits_processor": openais_penalties(start, -2, 0)}),
        ({"frequency_penalty": -1.0}, {"logits_processor": openais_penalties(start, 0, -1)}),
    ]
    engine.run(requests := [routed(NONE, max_tokens=30, **ours) for ours, _ in cases])
    expected = [
        plain.model.generate(**inputs, do_sample=False, max_new_tokens=30, **theirs)[0, start:]
        for _, theirs in cases
    ]
    texts = [each.generation.text.strip() for each in requests]
    assert texts == [text.strip() for text in plain.tokenizer.batch_decode(expected, True)]
    assert len(set(texts)) == len(cases)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_json_is_valid_or_left_unfinished_and_leaves_its_batch_alone(engine, llava, schema):
    ends = tuple((token, 6.0) for token in Plain(llava).tokenizer.convert_tokens_to_ids([*'"}]']))
    options = {"temperature": 1, "seed": 0, "logit_bias": ends}
    options["constraint"] = Constraint.of_schema(schema)
    engine.run([free := routed(NONE), whole := routed(NONE, max_tokens=400, **options)])
    jsonschema.validate(json.loads(whole.generation.text), schema)
    assert whole.generation.finish_reason == "stop"
    engine.run([cut := routed(NONE, max_tokens=whole.generation.tokens - 1, **options)])
    assert cut.generation.finish_reason == "length"
    assert whole.generation.text.startswith(cut.generation.text)
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut.generation.text)
    assert free.generation.text.strip() == Plain(llava).answer("what colour", max_tokens=12)


def test_choices_and_patterns_hold(engine):
    choices, pattern = ["yes", "yes, twice", "猫", "<s>", "a/b\n"], r"[0-9]{2}/[A-C]+"
    constraints = [Constraint.of_choices(choices), Constraint("regex", (pattern,))]
    chosen, matched = (
        [routed(NONE, temperature=2, seed=n, max_tokens=20, constraint=each) for n in range(25)]
        for each in constraints
    )
    engine.run(chosen + matched)
    texts = {each.generation.text for each in chosen}
    assert len(texts) > 2 and texts <= set(choices)
    assert all(re.fullmatch(pattern, each.generation.text) for each in matched)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "cannot be enforced.*uniqueItems"),
        ({"type": "strin"}, "Invalid type: strin"),
        ({"$ref": "other.json"}, "cannot be enforced"),
    ],
)
def test_a_schema_that_cannot_be_met_is_an_error(engine, schema, message):
    with pytest.raises(InputError, match=message):
        engine.run([routed(NONE, constraint=Constraint.of_schema(schema))])


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "object"}, (0, '{"answer": "7"}')),
        ({"properties": {"n": {"type": "integer"}}}, (0, '{"n": 7}')),
        ({"enum": ["pin", "other"]}, (1, '"pin"')),
        ({"type": "object", "properties": {"a": {}, "b": {}}}, None),
    ],
)
def test_a_label_is_put_into_a_schema_that_has_one_place_for_it(schema, expected):
    assert Constraint.of_schema(schema).first_fitting(["7", "pin"]) == expected


BAY = {"properties": {"bay": {"enum": ["north", "south"]}}, "required": ["bay"]}
SEND = json.dumps({"type": "function", "function": {"name": "send", "parameters": BAY}})


@pytest.fixture(scope="module", params=["hermes", "llama", "mistral", "name first"])
def caller(request, runner_for, tmp_path_factory):
    """A runner for each way in which templates write a call."""
    template = tool_templates.STYLES[request.param]
    return runner_for(
        tool_templates.save_model(tmp_path_factory.mktemp("calls"), template, weights=True)
    )


def calling(**sampling):
    made = routed(NONE, tools=(SEND,), several_calls=False, **{"max_tokens": 300, **sampling})
    made.row = replace(made.row, tools=(SEND,))
    return made


def test_a_required_call_fits_its_schema_in_each_templates_own_form(caller):
    requests = [calling(must_call=True, temperature=1, seed=seed) for seed in range(3)]
    Engine(lambda: caller, GenerateSettings()).run(requests)
    for each in requests:
        (call,) = each.generation.calls
        assert (call.name, each.generation.text, each.answer().warnings) == ("send", "", [])
        jsonschema.validate(json.loads(call.arguments), BAY)


def wanting(caller, text, **sampling):
    """Return the answer of a model that writes `text` for as long as it is allowed to."""
    request, tokenizer = calling(**sampling), caller.prompter.tokenizer
    made = caller.prepare(request.row, (), request.sampling)
    sequence = TokenSequence(made, Vocabulary(caller.prompter, len(tokenizer)))
    wanted = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    chance = torch.Generator().manual_seed(0)
    while made.finish_reason is None:
        logits = torch.rand(len(tokenizer), generator=chance)
        logits[wanted[min(made.tokens, len(wanted) - 1)]] = 9
        BatchSampler().extend([sequence], logits[None])
        assert made.error is None
    return made


def test_a_strict_tool_holds_a_call_that_the_model_chooses_to_make(caller):
    form, wrong = caller.prompter.calls, ToolCall("send", '{"bay": "west"}', "call00001")
    before = "say" if form.is_marked else ""
    text = before + form.write([wrong])
    assert wanting(caller, text).calls[0].arguments == wrong.arguments
    held = wanting(caller, text, strict_tools=("send",))
    jsonschema.validate(json.loads(held.calls[0].arguments), BAY)
    assert (held.text, held.finish_reason, held.warnings) == (before, "stop", [])
    plain = wanting(caller, '{"bay": "west"}', strict_tools=("send",))
    assert (plain.text, plain.calls) == ('{"bay": "west"}', ())
    if not form.is_marked:
        odd = '{"parameters": {"bay": "west"}, "name": "send"}'
        assert wanting(caller, odd, strict_tools=("send",)).warnings == [NOT_STRICT]


def test_a_cut_call_keeps_its_unfinished_arguments(caller):
    text = caller.prompter.calls.write([ToolCall("send", '{"bay": "north"}', "call00001")])
    begun = text[: text.index("north")]
    length = len(caller.prompter.tokenizer.encode(begun, add_special_tokens=False))
    cut = wanting(caller, text, max_tokens=length)
    assert (cut.text, cut.finish_reason) == ("", "length")
    assert cut.calls == (ToolCall("send", '{"bay": "'),)
