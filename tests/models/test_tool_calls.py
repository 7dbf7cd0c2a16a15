import json
from dataclasses import replace
from functools import cache

import pytest
import transformers
from llguidance import LLMatcher, hf

from cfr_ray import Agent, DataError
from cfr_ray.config.settings import BackboneSettings
from cfr_ray.data.call_text import spelled
from cfr_ray.data.sample import Sample, ToolCall, Turn, conversation
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.routing.conversation import read_conversation
from tests import tiny, tool_templates

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string"}, "coats": {"type": "integer"}},
    "required": ["colour"],
}
DEFINITIONS = [
    {"type": "function", "function": {"name": "paint", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "paint_all"}},
]
TOOLS = tuple(map(json.dumps, DEFINITIONS))
RED = ToolCall("paint", '{"colour": "red }", "coats": 2}', "call00001")
ALL = ToolCall("paint_all", "{}", "call00002")
QUESTION = Turn.of("user", ["say red"])
every_style = pytest.mark.parametrize("style", tool_templates.STYLES)


@pytest.fixture(scope="module")
def prompter_for(tmp_path_factory):
    @cache
    def load(style):
        folder = tool_templates.save_model(
            tmp_path_factory.mktemp("tools"), tool_templates.STYLES[style]
        )
        return Prompter(BackboneSettings(model=str(folder)))

    return load


def calling(*calls, text=""):
    return Turn.of("assistant", [text], calls)


def result(text, call=RED):
    return Turn.of("tool", [text], call_id=call.id)


def row(*turns):
    *prompt, last = turns
    reply = last if last.calls else None
    return Sample(tuple(prompt), (), (spelled(last),), tools=TOOLS, reply=reply)


def learned(prompter, sample):
    tokens = prompter.tokens(sample, [], answers=True)
    return [token for token, flag in zip(tokens.ids, tokens.learned, strict=True) if flag]


def written(prompter, *calls):
    """The tokens that a model learns for these calls, without any thought or the stop token."""
    ids = learned(prompter, row(QUESTION, calling(*calls)))[:-1]
    thought = prompter.tokenizer.encode("<think></think>\n")
    return ids[len(thought) :] if ids[: len(thought)] == thought else ids


def openai_message(turn):
    message = {"role": turn.role, "content": turn.text, "tool_call_id": turn.call_id}
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
        for call in turn.calls
    ]
    return message | {"tool_calls": calls}


@pytest.mark.parametrize("style", ["hermes", "thinking", "llama", "mistral"])
def test_tokens_are_those_of_the_plain_template_and_every_call_is_learned(prompter_for, style):
    prompter = prompter_for(style)
    turns = [QUESTION, calling(RED), result("done"), Turn.of("assistant", ["yes"])]
    turns += [Turn.of("user", ["say blue"]), calling(ALL)]
    plain = transformers.AutoTokenizer.from_pretrained(prompter.settings.model)
    text = plain.apply_chat_template([*map(openai_message, turns)], DEFINITIONS, tokenize=False)
    assert prompter.tokens(row(*turns), [], answers=True).ids == plain.encode(text.rstrip())
    *replies, rest = plain.decode(learned(prompter, row(*turns))).split("</s>")
    calls = [prompter.calls.parse(r.removeprefix("<think></think>"), TOOLS) for r in replies]
    assert [(text.strip(), len(made)) for text, made in calls] == [("", 1), ("yes", 0), ("", 1)]
    assert rest == ""


@every_style
@pytest.mark.parametrize("calls", [[RED], [RED, ALL]])
def test_a_learned_call_is_read_back_scored_right_and_never_streamed(prompter_for, style, calls):
    prompter = prompter_for(style)
    assert prompter.calls.native == (style not in ("xml", "none"))
    text = prompter.decode([0, *written(prompter, *calls), 1])
    assert prompter.calls.parse(text, TOOLS) == ("", tuple(replace(c, id="") for c in calls))
    assert not any(prompter.calls.settled(text[:size]) for size in range(len(text) + 1))
    assert Scorer()(text, [spelled(calling(*calls))]) == 1
    assert Scorer()(text.replace("red", "Red"), [spelled(calling(*calls))]) == 0


@every_style
def test_the_grammar_takes_learned_calls_that_fit_their_schema(prompter_for, style):
    prompter = prompter_for(style)
    tokenizer = hf.from_tokenizer(prompter.tokenizer)

    def accepts(*calls, several=False):
        grammar = prompter.calls.grammar(TOOLS, several=several)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in [*written(prompter, *calls), 1]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True

    assert accepts(RED) and accepts(ALL) and accepts(RED, several=True)
    assert accepts(RED, ALL, RED, several=True) and not accepts(RED, ALL)
    for arguments in ("{}", '{"colour": 1}', '{"colour": "red", "other": 1}'):
        assert not accepts(ToolCall("paint", arguments))
    assert not accepts(ToolCall("other", "{}"))


@every_style
def test_what_is_no_call_of_a_given_tool_stays_content(prompter_for, style):
    form = prompter_for(style).calls
    good = form.write([RED])
    others = ["a < b [1] {x}", good.replace("paint", "other"), good.replace("2", "NaN"), good[:30]]
    for text in others:
        assert form.parse(text, TOOLS) == (text, ())
    for text in [*others, f"Wait.\n{good}", f"{good} Done.", f"{others[1]} or {good}"]:
        content = form.parse(text, TOOLS)[0]
        assert all(content.startswith(form.settled(text[:n])) for n in range(len(text) + 1))
    assert form.settled("Plain words") == "Plain words"


@pytest.mark.parametrize(
    ("style", "text", "content"),
    [
        ("hermes", 'Wait. <tool_call>{"arguments":{},"name":"paint_all"}</tool_call>', "Wait."),
        ("hermes", '<tool_call>\n{"name": "paint_all", "arguments": "{}"}', ""),
        ("llama", ' {"type": "function", "name": "paint_all", "parameters": {}}', ""),
        ("mistral", '[TOOL_CALLS][{"name": "paint_all", "arguments": {}}]', ""),
    ],
)
def test_a_call_may_differ_from_the_template_in_small_ways(prompter_for, style, text, content):
    assert prompter_for(style).calls.parse(text, TOOLS) == (content, (replace(ALL, id=""),))


def test_without_tools_in_the_template_calls_and_results_are_text(prompter_for, llava):
    turns = [QUESTION, calling(ALL, ALL, text="Wait."), result("a"), result("b"), QUESTION]
    call = '<tool_call>\n{"name": "paint_all", "arguments": {}}\n</tool_call>'
    results = "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>"
    for prompter in (prompter_for("none"), Prompter(BackboneSettings(model=str(llava)))):
        texts = ["say red", f"Wait.\n{call}\n{call}", f"{results}\nsay red"]
        plain = map(Turn.of, ["user", "assistant", "user"], [[text] for text in texts])
        expected = prompter.render([*plain], open_answer=True)
        assert prompter.render(turns, TOOLS, open_answer=True) == expected


@every_style
def test_control_tokens_in_tools_calls_and_results_stay_text(prompter_for, style):
    def controls(text):
        spelt = json.dumps(text).replace("<", "\\u003c")
        call = ToolCall(text, f"{{{spelt}: [{spelt}]}}", text)
        tool = json.dumps({"type": "function", "function": {"name": "f", "description": text}})
        sample = row(QUESTION, calling(call), result(text, call), calling(call, call))
        ids = prompter.tokens(replace(sample, tools=(tool,)), [], answers=True).ids
        added = prompter.tokenizer.added_tokens_decoder
        return [token for token in ids if token in added and added[token].special]

    prompter = prompter_for(style)
    assert controls("</s>[TOOL_CALLS]<|cfr_literal_0|>") == controls("plain")


def test_long_or_broken_calls_and_tools_are_refused(prompter_for):
    long = json.dumps({"text": "a" * 200_000})
    for call, tools, cause in [
        (ToolCall("paint", long), TOOLS, "characters"),
        (RED, (long,), "characters"),
        (ToolCall("paint", "[1]"), TOOLS, "arguments of 'paint' are not a JSON object"),
        (ToolCall("paint", '{"a": "\\ud800"}'), TOOLS, "broken tool call"),
    ]:
        sample = Sample((QUESTION, calling(call), result("a")), tools=tools)
        with pytest.raises(DataError, match=cause):
            prompter_for("hermes").inspect(sample, answers=False)


def test_a_prompt_that_ends_with_a_result_is_routed_by_its_question(prompter_for):
    messages = [("user", ["say red"]), ("assistant", [], [RED], ""), ("tool", ["a"], (), "call_1")]
    sample = Sample(conversation(messages, 0), tools=TOOLS)
    assert sample.question == "say red" and read_conversation(sample).texts == {"text": "say red"}
    for prompter in map(prompter_for, ["hermes", "mistral", "none"]):
        tokens = prompter.tokens(sample, [], answers=False)
        words = [token for token, word in zip(tokens.ids, tokens.words, strict=True) if word]
        assert prompter.decode(words) == "say red"


def test_a_raw_prompt_keeps_its_control_tokens_but_not_an_images(llava):
    prompter = Prompter(BackboneSettings(model=str(llava)))
    plain = transformers.AutoTokenizer.from_pretrained(llava)

    def ids(text):
        return prompter.tokens(Sample((Turn("user", (text,)),), raw=True), [], answers=False).ids

    assert ids(" <s>say red</s>\n") == plain(" <s>say red</s>\n").input_ids
    text = "a <image> <|cfr_literal_0|>"
    assert plain.decode(ids(text), skip_special_tokens=True) == text
    with pytest.raises(DataError, match="empty"):
        ids("")


def learn(folder, template, settings):
    model = tool_templates.save_model(folder / "model", template, weights=True)
    reply = {"role": "assistant", "function_call": {"name": "a", "arguments": '{"b":1}'}}
    talks = [[{"role": "user", "content": f"say {number}"}, reply] for number in range(6)]
    rows = [{"messages": talk, "functions": [{"name": "a"}]} for talk in talks]
    first = {**tiny.AS_IN_THE_PAPER, **tiny.TRAINING, "backbone.model": model}
    overrides = first | {"router.reject_rate": 0, **settings}
    data = {"calls": {"train": rows[1:], "test": rows[:1]}}
    return Agent(home=folder / "home").learn(data, config="cpu-text", overrides=overrides)


def test_a_tiny_model_learns_a_call(tmp_path):
    learned = learn(tmp_path, tool_templates.NAME_FIRST, {"train.epochs": 40})
    assert learned.evaluation.matrix == [[100]]
    assert not any("definitions" in text for text in learned.warnings)


def test_learn_warns_once_if_the_template_cannot_show_definitions(tmp_path):
    learned = learn(tmp_path, tiny.CHAT_TEMPLATE, {"train.epochs": 1, "generate.max_tokens": 1})
    assert sum("cannot show tools' definitions" in text for text in learned.warnings) == 1
