"""A stand-in for a teacher: an OpenAI-compatible server that answers from a data file's labels.

    python benchmarks/stand_in_teacher.py DATA... [--port 8001] [--wrong 0.03]

It listens on loopback only, and runs no model. It counts a word as a token. As the judge, it says
yes to an answer that has all of the reference's words.
"""

import argparse
import hashlib
import json
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.call_text import OPENING, calls_in
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.teacher.judge import INSTRUCTIONS

Json = dict[str, Any]
Answers = Mapping[Any, str] | Callable[[Json], str]
"""By question, by `key_of` a question and its images, or as a function of the request's body.

An answer that is spelled as tool calls, as `cfr_ray.data.call_text` has them, is sent as calls.
"""
UNKNOWN = "I do not know."
IMAGE_TOKENS = 85


class Refusal(Exception):
    """A function that gives the answers raises this, to reply with an HTTP status."""

    def __init__(self, status: int, message: str = "The stand-in was told to fail.") -> None:
        self.status, self.message = status, message


class StandInTeacher:
    """Serves within a `with` block. To change its mind, change `answers`."""

    def __init__(
        self,
        answers: Answers,
        *,
        wrong: float = 0.0,
        seed: int = 0,
        key: str | None = None,
        port: int = 0,
    ) -> None:
        self.answers = answers
        self.wrong = wrong
        """The share of answers that are replaced by another of `answers`, at random."""
        self.key = key
        self.judge: Callable[[Json], str] = judge_by_words
        """Gives the verdict on a `reference` and an `answer`."""
        self.finish_reason = "stop"
        self.breaks_streams = False
        """Whether a stream's connection drops after its first word."""
        self.requests: list[Json] = []
        """Each body, added before its reply is sent."""
        self.headers: list[dict[str, str]] = []
        """Those of each request, with their names in lower case."""
        self._failures: tuple[int, float] = (500, 0)
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.teacher = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    @classmethod
    def from_files(cls, *data: Any, question: str | None = None, **options: Any) -> Self:
        """Answer the training and test rows of these files or folders, as `learn` reads them."""
        answers = {}
        for each in data:
            files, checker = find_files(Location.of(each)), Checker(DataSettings(question=question))
            rows = checker.rows([*files.train, *files.test])
            checker.insist(skip_bad_rows=True)
            for shard in rows.shards():
                answers |= {key_of(s.question, s.images): s.answers[0] for s in shard.read()}
        return cls(answers, **options)

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def fail(self, status: int = 500, times: float = float("inf")) -> None:
        """Give the next requests this status. A client's retries count, and `times=0` ends it."""
        self._failures = (status, times)

    def reply_to(self, path: str, headers: dict[str, str], body: Json) -> str:
        """Return the answer to one request, or raise Refusal."""
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            status, left = self._failures
            self._failures = (status, max(left - 1, 0))
            is_wrong = self._random.random() < self.wrong
        if left:
            raise Refusal(status)
        if path != "/v1/chat/completions":
            raise Refusal(404, f"No route {path}.")
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            raise Refusal(401, f"Incorrect API key provided: {headers.get('authorization')}")
        if not body.get("messages"):
            raise Refusal(400, "messages is required.")
        if body["messages"][0].get("content") == INSTRUCTIONS:
            return self.judge(json.loads(body["messages"][1]["content"]))
        if callable(self.answers):
            return self.answers(body)
        question, images = asked_in(body)
        answer = self.answers.get(key_of(question, images)) or self.answers.get(question, UNKNOWN)
        if is_wrong:
            return self._random.choice(sorted({*self.answers.values()} - {answer}) or [UNKNOWN])
        return answer


def key_of(question: str, images: Any = ()) -> Any:
    """Return the question or, if it has images, the question with a digest of their pixels."""
    digests = [hashlib.sha256(image.load().tobytes()).digest() for image in images]
    return (question, *digests) if digests else question


def asked_in(body: Json) -> tuple[str, list[Picture]]:
    """Return the last user turn's text, and the images of all turns."""
    parts = [part for message in body["messages"] for part in _parts(message)]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    asked = [message for message in body["messages"] if message["role"] == "user"]
    images = [Picture.from_data_uri(url, "image") for url in urls if url.startswith("data:")]
    return _text(asked[-1]) if asked else "", images


def judge_by_words(texts: Json) -> str:
    given, wanted = ({*re.findall(r"\w+", texts[key].lower())} for key in ("answer", "reference"))
    return "yes" if wanted <= given else "no"


def _parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(message: Json) -> str:
    return "\n".join(part["text"].strip() for part in _parts(message) if part["type"] == "text")


def _message(answer: str) -> Json:
    calls = [
        {"id": f"call_{at}", "type": "function"}
        | {"function": {"name": call.name, "arguments": call.arguments}}
        for at, call in enumerate(calls_in(answer))
    ]
    if not calls:
        return {"role": "assistant", "content": answer}
    text = answer.partition(OPENING)[0].strip()
    return {"role": "assistant", "content": text or None, "tool_calls": calls}


def _usage(body: Json, answer: str) -> Json:
    images = sum(part["type"] == "image_url" for each in body["messages"] for part in _parts(each))
    prompt = sum(len(_text(each).split()) for each in body["messages"]) + IMAGE_TOKENS * images
    written = len(answer.split())
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    for word in re.findall(r"\S+\s*|\s+", message["content"] or ""):
        yield {"content": word}
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]}
        for piece in (arguments[:5], arguments[5:]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    teacher: StandInTeacher


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may give up.
            super().handle()

    def log_message(self, *_: Any) -> None:
        """Print nothing for a request."""

    def do_POST(self) -> None:
        teacher = self.server.teacher
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            answer = teacher.reply_to(self.path, headers, body)
        except Refusal as refusal:
            error = {"message": refusal.message, "type": "stand_in_error", "code": None}
            self._send(refusal.status, {"error": error})
            return
        message, usage = _message(answer), _usage(body, answer)
        reason = "tool_calls" if "tool_calls" in message else teacher.finish_reason
        head = {"id": f"chatcmpl-{len(teacher.requests)}", "created": 0, "model": body.get("model")}
        if body.get("stream"):
            has_usage = (body.get("stream_options") or {}).get("include_usage")
            self._stream(head, message, reason, usage if has_usage else None)
            return
        choice = {"message": message, "finish_reason": reason, "logprobs": None}
        choices = [{"index": index, **choice} for index in range(body.get("n") or 1)]
        self._send(200, head | {"object": "chat.completion", "choices": choices, "usage": usage})

    def _send(self, status: int, reply: Json) -> None:
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if status != 200:
            self.send_header("Retry-After-Ms", "1")
        if 300 <= status < 400:
            self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, head: Json, message: Json, reason: str, usage: Json | None) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        steps = [*((delta, None) for delta in _deltas(message)), ({}, reason)]
        events: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]}
            for delta, end in steps
        ]
        events += [{"choices": [], "usage": usage}] if usage else []
        lines = [json.dumps(head | {"object": "chat.completion.chunk"} | each) for each in events]
        breaks = self.close_connection = self.server.teacher.breaks_streams
        for line in lines[:2] if breaks else [*lines, "[DONE]"]:
            data = f"data: {line}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if not breaks:
            self.wfile.write(b"0\r\n\r\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="+", help="Files or folders of rows with answers.")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--wrong", type=float, default=0.0, help="The share of wrong answers.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--question", help="For rows that have none, such as class folders.")
    options = vars(parser.parse_args())
    teacher = StandInTeacher.from_files(*options.pop("data"), **options)
    with teacher, suppress(KeyboardInterrupt):
        print(f"The stand-in teacher is at {teacher.url}  Stop: Ctrl-C", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
