"""The stand-in for vLLM, through OpenAI's own client."""

import json

import openai
import pytest

from tests import tiny
from tests.plain import Plain
from tests.vllm_stand_in import VllmStandIn

ASKED = {"model": "base", "messages": tiny.user("what colour"), "max_tokens": 6, "temperature": 0}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def vllm(chat_model):
    with VllmStandIn(chat_model, served_model_name="base", tool_call_parser="hermes") as running:
        yield running


@pytest.fixture(scope="module")
def client(vllm):
    return openai.OpenAI(base_url=f"{vllm.url}/v1", api_key="unused", max_retries=0)


def chat(client, **options):
    return client.chat.completions.create(**ASKED | options)


def test_a_stream_adds_up_to_the_plain_answer(client, chat_model):
    whole = chat(client, logprobs=True, top_logprobs=2)
    text = whole.choices[0].message.content
    assert text.strip() == Plain(chat_model).answer("what colour")
    assert len(whole.choices[0].logprobs.content[0].top_logprobs) == 2
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert last.usage == whole.usage
    assert chat(client, stop=text[-2:]).choices[0].message.content == text.partition(text[-2:])[0]
    options = {"model": "base", "prompt": "what", "seed": 1, "logprobs": 1, "max_tokens": 4}
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)]
    assert "".join(pieces) == client.completions.create(**options).choices[0].text


def test_choices_and_forced_tools_constrain_the_answer(client):
    reply = chat(client, extra_body={"structured_outputs": {"choice": ["red", "blue"]}})
    assert reply.choices[0].message.content in ("red", "blue")
    (choice,) = chat(client, tools=TOOLS, tool_choice="required", max_tokens=20).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"n": 0}
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"model": "other"}, 404),
        ({"guided_choice": ["a"]}, 400),
        ({"max_tokens": 513}, 400),
        ({"tools": TOOLS}, 400),
        ({"top_logprobs": 2}, 400),
        ({"stop": list("abcde")}, 400),
        ({"continue_final_message": True}, 400),
        ({"response_format": {"type": "json_schema"}}, 400),
    ],
)
def test_refusals(client, fields, status):
    with pytest.raises(openai.APIStatusError) as error:
        chat(client, extra_body=fields)
    assert error.value.status_code == status


def test_a_stream_can_be_held_failed_or_cut_off(vllm, client):
    with vllm.holding() as held:
        stream = chat(client, stream=True)
        assert held.wait(10) and vllm.open_streams == 1
    assert list(stream)[-1].choices[0].finish_reason
    vllm.fail_after = 1
    with pytest.raises(openai.APIError, match="Internal"):
        list(chat(client, stream=True))
    vllm.fail_after = None
    with vllm.holding() as held:
        stream = chat(client, stream=True)
        assert held.wait(10)
        vllm.restart()
    with pytest.raises(Exception, match=r"(?i)connection"):
        list(stream)
    assert chat(client).choices and not vllm.open_streams
