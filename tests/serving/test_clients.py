"""What real clients send and expect: openai, langchain-openai and litellm."""

import json
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel, ConfigDict, Field

from cfr_ray.inference.request import Request
from cfr_ray.serving.api.classify import ClassifyBody
from tests import tiny
from tests.plain import Plain
from tests.serving.conftest import SORRY
from tests.tiny import user

BASE = {"model": "base", "messages": user("say")}
COLOUR = user("what colour", tiny.png("green", "colour25"))
PIN = user("I forgot my PIN")


class Parcel(BaseModel):
    """Send a parcel."""

    model_config = ConfigDict(extra="forbid")
    bay: Literal["north", "south"]
    count: int = Field(ge=1, le=9)
    urgent: bool


class Intent(BaseModel):
    intent: str


SEND = {"type": "function", "function": {"name": "send", "parameters": Parcel.model_json_schema()}}
WAIT = {"type": "function", "function": {"name": "wait"}}


def chat(api, **fields):
    response = api.http.post("/v1/chat/completions", json=BASE | fields)
    assert response.status_code == 200, response.text
    return response.json()


def warned(reply):
    """Its warnings, but for that of a cut answer: the tiny model never ends one."""
    return [each for each in reply["cfr"]["warnings"] if "was cut after" not in each]


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_neutral_values_change_nothing(api):
    neutral = {
        **{name: [] for name in ("tools", "functions", "stop", "stop_token_ids", "bad_words")},
        **{name: {} for name in ("logit_bias", "chat_template_kwargs", "metadata")},
        **dict.fromkeys(["n", "best_of", "top_p", "repetition_penalty", "length_penalty"], 1),
        **dict.fromkeys(["min_p", "min_tokens", "presence_penalty", "top_logprobs"], 0),
        **dict.fromkeys(["audio", "seed", "max_tokens", "structured_outputs"], None),
        "reasoning_effort": "none",
        "top_k": -1,
        "tool_choice": "auto",
        "echo": False,
        "skip_special_tokens": True,
        "response_format": {"type": "text"},
    }
    reply = chat(api, **neutral)
    assert (content(reply), warned(reply)) == (content(chat(api)), [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"skip_special_tokens": False}, "skip_special_tokens is not supported"),
        ({"logit_bias": {"99999": 1}}, "has no token 99999"),
        ({"logit_bias": {"red": 1}}, "logit_bias"),
        ({"n": 500}, "n: Input should be less"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"structured_outputs": {"json": {"type": "strin"}}}, "Invalid type: strin"),
        ({"structured_outputs": {"regex": "("}}, "pattern cannot be enforced"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar is not supported"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "one constraint"),
        ({"tools": [WAIT], "tool_choice": SEND}, "send is not among the tools"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [WAIT]}}, "not among"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(api, fields, message):
    response = api.http.post("/v1/chat/completions", json=BASE | fields)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True)


def test_a_max_tokens_beyond_the_context_is_cut_to_fit(api):
    reply = chat(api, messages=user("say " * 480), max_tokens=4096, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")
    assert "limit of 512 tokens" in reply["cfr"]["warnings"][0]


def test_fields_of_a_message_that_the_model_does_not_see_are_named(api):
    reply = chat(api, messages=[{"role": "user", "content": "say", "name": "Ann", "audio": None}])
    assert warned(reply) == ["These fields of the messages were left out: name."]


def test_logprobs_are_the_models_own_whole_and_streamed(api, llava):
    asked = BASE | {"logprobs": True, "top_logprobs": 3, "max_tokens": 5}
    entries = api.openai.chat.completions.create(**asked).choices[0].logprobs.content
    plain = Plain(llava)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    logits = plain.model.generate(**plain.inputs("say"), max_new_tokens=5, **options).logits
    expected = torch.cat(logits).log_softmax(1).topk(3).values
    found = [[rival.logprob for rival in entry.top_logprobs] for entry in entries]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelled.strip() == plain.answer("say", max_tokens=5)
    with api.openai.chat.completions.stream(**asked, stop="never") as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert [entry.token for entry in streamed] == [entry.token for entry in entries]


def test_n_answers_differ_repeat_with_a_seed_and_count_their_prompt_once(api):
    asked = BASE | {"n": 12, "temperature": 1, "seed": 3, "extra_body": {"ignore_eos": True}}
    reply = api.openai.chat.completions.create(**asked)
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 12 and reply.usage.completion_tokens == 12 * 6
    assert reply.usage.prompt_tokens == chat(api)["usage"]["prompt_tokens"]
    streamed = [""] * 12
    for chunk in api.openai.chat.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_top_k_the_penalties_and_biases_reach_the_engine(api):
    greedy = content(chat(api, max_tokens=30))
    assert content(chat(api, max_tokens=30, temperature=2, top_k=1)) == greedy
    for name, value in [("presence", -2), ("frequency", -2), ("repetition", 0.5)]:
        assert content(chat(api, max_tokens=30, **{f"{name}_penalty": value})) != greedy
    assert len(set(content(chat(api, logit_bias={"70": 100})))) == 1


@pytest.mark.parametrize("asked", [BASE, {"model": "colour", "messages": COLOUR}])
def test_parse_gives_a_pydantic_model(api, asked):
    reply = api.openai.chat.completions.parse(**asked, response_format=Parcel)
    assert isinstance(reply.choices[0].message.parsed, Parcel)
    cut = chat(api, **asked, response_format={"type": "json_object"}, max_tokens=3, stop='"')
    assert (cut["choices"][0]["finish_reason"], content(cut).strip()[0]) == ("length", "{")
    with pytest.raises(json.JSONDecodeError):
        json.loads(content(cut))


@pytest.mark.parametrize("spelling", [{"guided_choice": ["left", "right"]}, "structured_outputs"])
def test_a_list_of_choices_is_spelt_as_in_vllm(api, spelling):
    fields = {spelling: {"choice": ["left", "right"]}} if isinstance(spelling, str) else spelling
    assert content(chat(api, model="auto", messages=COLOUR, **fields)) in ("left", "right")


def test_a_head_answers_in_the_required_shape_or_gives_way(api):
    def parse(shape):
        return api.openai.chat.completions.parse(model="auto", messages=PIN, response_format=shape)

    fitted, generated = parse(Intent), parse(Parcel)
    assert (fitted.choices[0].message.parsed.intent, fitted.cfr["via"]) == ("pin", "head")
    assert (generated.cfr["expert"], generated.cfr["via"]) == ("bank", "base")
    assert generated.choices[0].message.parsed and "says 'pin'" in generated.cfr["warnings"][0]
    second = chat(api, model="auto", messages=PIN, guided_choice=["balance", "other"])
    assert (content(second), second["cfr"]["confidence"]) == ("balance", None)
    scored = chat(api, model="auto", messages=PIN, logprobs=True)
    (entry,) = scored["choices"][0]["logprobs"]["content"]
    assert torch.tensor(entry["logprob"]).exp() == pytest.approx(scored["cfr"]["confidence"])


def test_what_is_turned_away_is_a_refusal_where_the_answer_needs_a_shape(api):
    asked = {"model": "auto", "messages": user("who won the world cup")}
    assert content(chat(api, **asked)) == SORRY
    message = api.openai.chat.completions.parse(**asked, response_format=Parcel).choices[0].message
    assert (message.parsed, message.refusal) == (None, SORRY)


def test_optional_tools_are_left_out_where_the_template_has_none(api):
    reply = chat(api, tools=[SEND])
    assert content(reply) == content(chat(api)) and "has no tools" in reply["cfr"]["warnings"][0]


def test_a_required_call_fits_its_schema_and_its_result_goes_back(api):
    asked = BASE | {"tools": [WAIT, SEND], "tool_choice": {"type": "function"} | SEND}
    choice = api.openai.chat.completions.create(**asked).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "send" and Parcel.model_validate_json(call.function.arguments)
    with api.openai.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "sent"}
    later = api.openai.chat.completions.create(
        model="base", messages=[*BASE["messages"], choice.message, result]
    )
    assert later.usage.prompt_tokens > 50 and warned(later.model_dump()) == []
    length = chat(api, **asked)["usage"]["completion_tokens"] - 20
    cut = chat(api, **asked, max_tokens=length)["choices"][0]
    begun = cut["message"]["tool_calls"][0]["function"]["arguments"]
    assert (cut["finish_reason"], begun[0], "}" in begun) == ("length", "{", False)


def test_allowed_tools_limit_the_call_in_both_shapes(api):
    for name, tool in {"send": SEND, "wait": WAIT}.items():
        named = {"type": "function", "function": {"name": name}}
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
        reply = chat(api, tools=[SEND, WAIT], tool_choice=choice, parallel_tool_calls=False)
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == name
        flat = [{"type": "function", **each["function"]} for each in (SEND, WAIT)]
        choice = {"type": "allowed_tools", "mode": "required"}
        choice["tools"] = [{"type": "function", "name": tool["function"]["name"]}]
        response = api.openai.responses.create(
            model="base", input="say", tools=flat, tool_choice=choice, parallel_tool_calls=False
        )
        openai.types.responses.ToolChoiceAllowed.model_validate(response.to_dict()["tool_choice"])
        assert response.output[0].name == name


def test_strict_and_force_reach_the_request(api, monkeypatch):
    seen, take = [], Request.take
    monkeypatch.setattr(Request, "take", lambda self, route: (seen.append(self), take(self, route)))
    strict = {"type": "function", "function": SEND["function"] | {"strict": True}}
    reply = chat(api, tools=[WAIT | {"defer_loading": True}, strict], force=True)
    assert (seen[-1].sampling.strict_tools, seen[-1].force) == (("send",), True)
    assert "fields of the tools were left out: defer_loading" in reply["cfr"]["warnings"][0]
    bodies = {"route": BASE, "responses": {"input": "say"}, "completions": {"prompt": "say"}}
    for path, body in bodies.items():
        for force in (False, True):
            api.http.post(f"/v1/{path}", json=body | {"force": force}).raise_for_status()
            assert seen[-1].force is force
    assert ClassifyBody(messages=PIN, force=True).question().force


def test_an_earlier_refusal_is_read_as_the_assistants_text(api):
    def after(**said):
        reply = chat(api, messages=[*PIN, {"role": "assistant", **said}, *user("say")])
        return content(reply), reply["usage"]["prompt_tokens"], reply["cfr"]["warnings"]

    part = {"type": "refusal", "refusal": SORRY}
    assert after(content=[part]) == after(refusal=SORRY) == after(content=SORRY)


def test_responses_take_reasoning_that_asks_for_none_and_earlier_reasoning_items(api):
    plain = api.openai.responses.create(model="base", input="say")
    item = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "hm"}]}
    response = api.openai.responses.create(
        model="base",
        input=[item, {"role": "user", "content": "say"}],
        reasoning={"effort": None, "summary": "auto", "generate_summary": None},
        include=["web_search_call.results"],
        truncation="auto",
    )
    assert response.output_text == plain.output_text
    assert "reasoning items were left out" in response.cfr["warnings"][0]
    with pytest.raises(openai.BadRequestError, match="reasoning is not supported"):
        api.openai.responses.create(model="base", input="say", reasoning={"effort": "high"})


def test_completions_go_on_from_the_text_as_plain_generate_does(api, llava):
    plain, prompts = Plain(llava), ["<s>say the word", " what colour is "]
    expected = []
    for prompt in prompts:
        inputs = plain.tokenizer(prompt, return_tensors="pt")
        ids = plain.model.generate(**inputs, do_sample=False, max_new_tokens=8)[0]
        expected.append(plain.tokenizer.decode(ids[inputs["input_ids"].shape[1] :], True))
    asked = {"model": "base", "prompt": prompts, "max_tokens": 8}
    reply = api.openai.completions.create(**asked, logprobs=2)
    assert [choice.text for choice in reply.choices] == expected
    assert len(reply.choices[0].logprobs.token_logprobs) == 8
    echoed = ["", ""]
    for chunk in api.openai.completions.create(**asked, echo=True, stream=True):
        echoed[chunk.choices[0].index] += chunk.choices[0].text
    assert echoed == [prompt + text for prompt, text in zip(prompts, expected, strict=True)]
    routed = api.openai.completions.create(model="auto", prompt="I forgot my PIN")
    assert (routed.choices[0].text, routed.cfr["via"]) == ("pin", "head")


def test_responses_answer_stream_parse_and_call(api):
    image = {"type": "input_image", "image_url": COLOUR[0]["content"][1]["image_url"]["url"]}
    parts = [{"type": "input_text", "text": "what colour"}, image | {"detail": "auto"}]
    asked = {"model": "auto", "input": [{"role": "user", "content": parts}]}
    response = api.openai.responses.create(**asked)
    openai.types.responses.Response.model_validate(response.to_dict())
    assert (response.output_text, response.cfr["expert"]) == ("green", "colour")
    with api.openai.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == "green"

    base = {"model": "base", "input": "say"}
    *_, last = api.openai.responses.create(**base, max_output_tokens=4, stream=True)
    assert (last.type, last.response.usage.output_tokens) == ("response.incomplete", 4)
    assert api.openai.responses.parse(**base, text_format=Parcel).output_parsed.count
    tools = {"tools": [{"type": "function", **SEND["function"]}], "tool_choice": "required"}
    with api.openai.responses.stream(**base, **tools, parallel_tool_calls=False) as stream:
        (call,) = stream.get_final_response().output
    assert Parcel.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sent"}
    turns = [*asked["input"], *response.output, {"role": "user", "content": "say"}, call, result]
    assert api.openai.responses.create(model="base", input=turns).usage.input_tokens > 60
    with pytest.raises(openai.BadRequestError, match="no response is stored"):
        api.openai.responses.create(**base, previous_response_id=response.id)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_chats_streams_and_gets_structured_output(api, use_responses_api):
    from langchain_openai import ChatOpenAI

    def model(name):
        options = {"api_key": "none", "use_responses_api": use_responses_api, "max_retries": 0}
        return ChatOpenAI(model=name, base_url=f"{api.url}/v1", **options)

    assert model("auto").invoke(COLOUR).text == "green"
    assert "".join(chunk.text for chunk in model("auto").stream("I forgot my PIN")) == "pin"
    for method in ("json_schema", "function_calling"):
        assert model("base").with_structured_output(Parcel, method=method).invoke("say").count


def test_litellm_chats_streams_calls_and_completes(api):
    import litellm

    server = {"api_base": f"{api.url}/v1", "api_key": "none"}
    reply = litellm.completion("openai/auto", COLOUR, max_tokens=4096, **server)
    assert reply.choices[0].message.content == "green"
    chunks = litellm.completion("openai/auto", PIN, stream=True, **server)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "pin"
    reply = litellm.completion("openai/base", PIN, tools=[SEND], tool_choice=SEND, **server)
    assert Parcel.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)
    reply = litellm.completion("openai/base", PIN, response_format=Parcel, **server)
    assert Parcel.model_validate_json(reply.choices[0].message.content)
    completed = litellm.text_completion("I forgot my PIN", "text-completion-openai/auto", **server)
    assert completed.choices[0].text == "pin"
    assert litellm.responses("I forgot my PIN", "openai/auto", **server).output_text == "pin"
