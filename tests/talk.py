"""Small text domains that a real embedder can tell apart. The rows are model-written."""

from itertools import product

OPENINGS = ["", "hello, ", "please help: ", "quick question, "]
INTENTS = {
    "bank": {
        "balance": [
            "how much money is in my account",
            "what is my balance",
            "show my savings total",
        ],
        "lost_card": ["I lost my debit card", "my card was stolen", "I cannot find my bank card"],
        "transfer": [
            "send 50 dollars to my son",
            "move money to savings",
            "wire cash to my landlord",
        ],
        "pin": ["I forgot my PIN", "change my PIN number", "how do I reset the PIN of my card"],
    },
    "kitchen": {
        "recipe": ["how do I make pancakes", "give me a soup recipe", "how can I bake bread"],
        "cook_time": [
            "how long do I boil eggs",
            "how long does rice cook",
            "roasting time for beef",
        ],
        "swap": ["can I use oil for butter", "what can replace eggs", "a substitute for flour"],
        "calories": [
            "calories in a banana",
            "how fattening is pizza",
            "how many calories has cake",
        ],
    },
}
STRANGERS = [
    "is it safe to keep gold at home",
    "which shares should I buy",
    "do you sell car insurance",
    "when does your branch open",
    "can I get a mortgage",
    "what is the tax on a gift",
]
"""Near the bank's questions, and none of its intents."""


def rows(domain, **more):
    return [
        {"question": opening + question, "answer": intent, **more}
        for intent, questions in INTENTS[domain].items()
        for opening, question in product(OPENINGS, questions)
    ]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
