"""Play an application that has a large model sort a shop's support tickets.

python benchmarks/tickets.py write tickets.jsonl    # the rows, for the stand-in teacher
python benchmarks/tickets.py send                   # the questions, through the openai client

The tickets are generated from a few patterns, so they are easier than real ones.
"""

import argparse
import json
import random
import time
from itertools import product
from pathlib import Path

import openai

SYSTEM = "Sort the support ticket. Reply with its queue's name only."
PATTERNS = {
    "refund": (
        "I want my money back for the {}",
        "please refund the {}",
        "when do I get repaid for the {} I returned",
    ),
    "delivery": ("where is my {}", "the {} has not arrived", "can you track the parcel with my {}"),
    "damage": (
        "the {} arrived broken",
        "there is a crack in my new {}",
        "my {} was crushed in the box",
    ),
    "cancel": (
        "cancel my order for the {}",
        "I no longer want the {}, stop the order",
        "do not send the {} after all",
    ),
    "invoice": (
        "I need an invoice for the {}",
        "send me the receipt for my {}",
        "the bill for the {} lacks our tax number",
    ),
    "stock": (
        "is the {} in stock",
        "when can I buy the {} again",
        "do you sell the {} in another colour",
    ),
}
GOODS = ("lamp", "chair", "kettle", "mirror", "clock", "vase", "radio", "desk", "camera", "teapot")
OPENINGS = ("", "Hello, ", "Good morning, ", "Sorry to bother you, but ", "Quick one: ")
ENDINGS = ("", ". Thanks", ". It is urgent", ". Please reply by email", ". I have written before")
REPORT_EVERY, NEARLY_ALL = 100, 90


def tickets() -> list[dict[str, str]]:
    """Return every ticket once, always in the same random order."""
    rows = [
        {"question": opening + pattern.format(good) + ending, "answer": queue}
        for queue, patterns in PATTERNS.items()
        for pattern, good, opening, ending in product(patterns, GOODS, OPENINGS, ENDINGS)
    ]
    random.Random(0).shuffle(rows)
    return rows


def send(url: str, rate: float, count: int | None) -> None:
    """Send `count` tickets or, with None, until the server answers nearly all of them itself."""
    client, rows = openai.OpenAI(base_url=url, api_key="unused"), tickets()[:count]
    for first in range(0, len(rows), REPORT_EVERY):
        here = right = 0
        batch = rows[first : first + REPORT_EVERY]
        for row in batch:
            due = time.monotonic() + 1 / rate
            reply = client.chat.completions.create(
                model="tickets",
                messages=[
                    {"role": "system", "content": SYSTEM},
                    {"role": "user", "content": row["question"]},
                ],
            )
            if reply.cfr["via"] != "teacher":
                here += 1
                right += reply.choices[0].message.content == row["answer"]
            time.sleep(max(0, due - time.monotonic()))
        line = f"Requests {first + 1:,} to {first + len(batch):,}: {here} answered here"
        print(line + (f", {right} of them as the teacher would" if here else ""), flush=True)
        if count is None and here >= NEARLY_ALL:
            return


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write").add_argument("file", type=Path)
    sending = commands.add_parser("send")
    sending.add_argument("--url", default="http://127.0.0.1:8000/v1")
    sending.add_argument("--rate", type=float, default=10, help="the most requests a second")
    sending.add_argument("--count", type=int, help="by default, until 90%% are answered here")
    options = parser.parse_args()
    if options.command == "write":
        options.file.write_text("".join(f"{json.dumps(row)}\n" for row in tickets()))
        return
    try:
        send(options.url, options.rate, options.count)
    except openai.APIConnectionError:
        raise SystemExit(
            f"Nothing answers at {options.url}. Wait until `cfr serve` says Serving."
        ) from None
    except openai.APIStatusError as error:
        raise SystemExit(error.message) from None


if __name__ == "__main__":
    main()
