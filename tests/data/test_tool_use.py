import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.sample import ToolCall
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.heads.training_labels import TrainingLabels

SCHEMA = {"type": "object", "properties": {"x": {"type": "number"}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "f", "arguments": '{"x":1.5}'}
SPELLED = '<tool_call>\n{"name": "f", "arguments": {"x": 1.5}}\n</tool_call>'
ASKED, DONE = {"role": "user", "content": "q"}, {"role": "assistant", "content": "done"}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": CALL}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "3"}
FORMATS = {
    "openai": ("messages", [ASKED, CALLING, RESULT, DONE], {"tools": [TOOL]}),
    "legacy": (
        "messages",
        [
            ASKED,
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "name": "f", "content": "3"},
            DONE,
        ],
        {"functions": [FUNCTION]},
    ),
    "sharegpt": (
        "conversations",
        [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1.5}}'},
            {"from": "observation", "value": "3"},
            {"from": "gpt", "value": "done"},
        ],
        {"tools": json.dumps([FUNCTION])},
    ),
    "anthropic": (
        "messages",
        [
            ASKED,
            DONE | {"content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1.5}}]},
            ASKED | {"content": [{"type": "tool_result", "tool_use_id": "c", "content": "3"}]},
            DONE,
        ],
        {"tools": [{"name": "f", "input_schema": SCHEMA}]},
    ),
    "gemini": (
        "contents",
        [
            {"role": "user", "parts": [{"text": "q"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": 1.5}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": 3}}]},
            {"role": "model", "parts": [{"text": "done"}]},
        ],
        {"tools": [{"functionDeclarations": [FUNCTION]}]},
    ),
    "langchain": (
        "messages",
        [
            {"type": "human", "data": {"type": "human", "content": "q"}},
            {
                "type": "ai",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"x": 1.5}}],
                "tool_calls": [{"type": "tool_call", "id": "c", "name": "f", "args": {"x": 1.5}}],
            },
            {"type": "tool", "content": "3", "tool_call_id": "c"},
            {"type": "ai", "content": "done", "additional_kwargs": {}},
        ],
        {"tools": [TOOL]},
    ),
    "responses": (
        "input",
        [
            ASKED,
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "3"},
            DONE,
        ],
        {"tools": [{"type": "function", **FUNCTION}]},
    ),
    "llama-factory": (
        "messages",
        [
            ASKED,
            DONE | {"content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
            {"role": "tool", "content": [{"type": "text", "value": "3"}]},
            DONE,
        ],
        {"tools": json.dumps([TOOL])},
    ),
    "bedrock": (
        "messages",
        [
            ASKED,
            DONE | {"content": [{"toolUse": {"toolUseId": "c", "name": "f", "input": {"x": 1.5}}}]},
            ASKED | {"content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "3"}]}}]},
            DONE,
        ],
        {"toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}}]}},
    ),
    "vercel": (
        "messages",
        [
            ASKED,
            DONE | {"content": [{"type": "tool-call", "toolName": "f", "args": {"x": 1.5}}]},
            {"role": "tool", "content": [{"type": "tool-result", "toolName": "f", "result": 3}]},
            DONE,
        ],
        {"tools": [FUNCTION]},
    ),
}


def read(file):
    checker = Checker(DataSettings())
    rows = checker.domain(find_files(Location.of(str(file))))[0]
    assert checker.problems.texts() == []
    return rows


@pytest.mark.parametrize(("key", "turns", "tools"), FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_same_calls_results_and_tools(save, check, key, turns, tools):
    file = save(*({key: turns[:size], **tools} for size in (4, 2, 3)))
    whole, calling, _ = read(file)
    assert [(t.role, t.text) for t in whole.turns] == [
        ("user", "q"),
        ("assistant", ""),
        ("tool", "3"),
    ]
    assert whole.turns[1] == calling.reply and whole.reply is None
    assert calling.reply.calls[0] in [ToolCall("f", '{"x": 1.5}', id) for id in ("c", "")]
    assert [*map(json.loads, whole.tools)] == [TOOL]
    found = check(file)
    assert [sample.answer for sample in found.samples] == ["done", SPELLED, SPELLED]
    assert found.samples[0].question == f"q\n{SPELLED}\n<tool_response>\n3\n</tool_response>"
    assert found.ignored == [] and "row 3: no reply follows" in found.warnings[0]


def test_a_replys_text_and_calls_in_turns_of_their_own_are_one_reply(save):
    call = {"role": "function_call", "content": json.dumps(CALL)}
    (sample,) = read(save({"messages": [ASKED, DONE, call, call]}))
    assert sample.answers == (f"done\n{SPELLED}\n{SPELLED}",)


@pytest.mark.parametrize(
    ("turns", "tools", "cause"),
    [
        ([DONE | {"function_call": CALL | {"arguments": "{x"}}], [], "broken tool call: the arg"),
        ([{"role": "function_call", "content": "f(1)"}], [], "broken tool call: expected JSON"),
        ([DONE | {"tool_calls": [{"name": "f", "kw": {"x": 1}}]}], [], "broken tool call: 'f' has"),
        ([DONE | {"content": [{"type": "web_search", "id": "s"}]}], [], "unsupported content part"),
        ([CALLING], "f", "broken tools: 'tools'"),
        ([RESULT, DONE], [], "tool result without a call"),
        ([ASKED | {"function_call": CALL}, DONE], [], "misplaced tool call"),
    ],
)
def test_bad_tool_use_is_refused_with_its_row(save, check, turns, tools, cause):
    problems = check(save({"messages": [ASKED, *turns], "tools": tools})).problems
    assert f"train.jsonl row 1: {cause}" in "\n".join(problems)


def test_the_nulls_that_arrow_adds_are_no_arguments_and_those_in_json_are(save):
    def row(arguments):
        tool = {"name": "f", "parameters": {"properties": {k: {"type": "x"} for k in arguments}}}
        call = {"name": "f", "arguments": arguments}
        return {"messages": [ASKED, DONE | {"tool_calls": [call]}], "tools": [tool]}

    rows = [row({"room": "den"}), row({"minutes": 5})]
    clean, table = read(file := save(*rows)).checksum, pa.Table.from_pylist(rows)
    pq.write_table(table, file.with_suffix(".parquet"))
    assert read(file.with_suffix(".parquet")).checksum == clean
    assert read(save(*table.to_pylist())).checksum == clean
    assert '"room": null' in next(iter(read(save(row({"room": None}))))).answers[0]


def test_the_advice_for_a_result_without_a_call_names_its_speaker(save, follow):
    file = save({"messages": [ASKED, DONE, {"role": "observation", "content": "3"}, DONE]})
    assert follow(file, "without a call")["samples"][0]["question"] == "3"


def test_only_real_tools_and_calls_change_a_checksum(save):
    def checksum(*turns, **keys):
        return read(save({"messages": [ASKED, *turns, DONE], **keys})).checksum

    assert checksum() == checksum(tools=[]) == checksum(tools=[{"name": "hammer"}])
    other = DONE | {"content": None, "function_call": CALL | {"arguments": "{}"}}
    found = [checksum(), checksum(tools=[TOOL]), checksum(CALLING, RESULT), checksum(other, RESULT)]
    assert len(set(found)) == 4


@pytest.mark.parametrize("turns", [[CALLING], [CALLING, RESULT, DONE]])
def test_calls_are_neither_a_closed_set_nor_a_heads_labels(save, turns):
    labelled = [{"messages": [ASKED, DONE | {"content": c}]} for c in ["yes", "done"] * 30]
    rows = read(save(*labelled, *[{"messages": [ASKED, *turns]}] * 5))
    answers = TrainingLabels.of(rows, len(rows))
    assert answers.names == ("done", "yes") and not (answers.is_closed or answers.suits_a_head())


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('Wait.<tool_call>{"arguments":{"x":1.50},"name":"f"}</tool_call>', 1),
        (SPELLED.replace("1.5", '"1.5"'), 0),
        (SPELLED.replace('"f"', '"g"'), 0),
        (SPELLED * 2, 0),
        (SPELLED[:30], 0),
        ("tool_call", 0),
    ],
)
def test_a_call_is_scored_by_its_name_and_arguments(answer, score):
    assert Scorer()(answer, [SPELLED]) == Scorer("dcl-rs")(answer, [SPELLED]) == score
