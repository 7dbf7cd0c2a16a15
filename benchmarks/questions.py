"""Which questions beside a familiar image get a confidence, on the agent of `cfr demo`.

    python benchmarks/questions.py

The questions are model-written and model-labelled. The check's thresholds were not tuned on them.
"""

from pathlib import Path

from halves import read_rows

from cfr_ray import Agent

DATA = Path("cfr-demo-data")
QUESTIONS = {
    "Rewordings of the taught question": {
        "parcels": """Tell me the right bay for this box
            What bay should handle this package?
            Assign this parcel to a bay.
            bay for this one?
            Where should this parcel be sent?
            Which loading bay is correct here?
            Sort this parcel
            Could you classify this please?""",
        "digits": """Write the number in words
            Which numeral is written here?
            What digit did they write?
            Read this handwriting
            Name the digit shown.
            Give me this number as a word
            Identify this
            What's the handwritten number?""",
    },
    "Other questions": {
        "parcels": """How heavy is this parcel?
            Is the box damaged?
            Who sent this package?
            When will this parcel arrive?
            How many bays are there?
            What is the shipping cost?
            Tell me a joke about cats
            Who won the World Cup in 2018?
            Translate good morning into German
            How do I reset my password?""",
        "digits": """What is this digit plus five?
            Is the number larger than four?
            Was it written with a pencil?
            Who wrote this digit?
            What is the square of this number?
            How thick is the stroke?
            Recommend a good film
            What's the weather in Oslo?
            Explain photosynthesis
            Book me a table for two""",
    },
}


def main() -> None:
    agent = Agent("demo")
    for kind, by_domain in QUESTIONS.items():
        replies = []
        for domain, questions in by_domain.items():
            image = DATA / domain / read_rows(DATA / domain / "test.jsonl")[0]["image"]
            replies += [agent.ask(line.strip(), image) for line in questions.splitlines()]
        sure = sum(reply.confidence is not None for reply in replies)
        refused = sum(reply.expert is None for reply in replies)
        print(f"{kind}: {sure} sure, {len(replies) - sure - refused} warned, {refused} refused")


if __name__ == "__main__":
    main()
