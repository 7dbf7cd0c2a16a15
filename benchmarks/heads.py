"""Learning text domains with heads alone, beside importing transformers and loading SmolLM2.

python benchmarks/heads.py text/*/ --home HOME
"""

import argparse
from statistics import median

from watching import CFR, watch

LOAD = """from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({0!r}), AutoModelForCausalLM.from_pretrained({0!r})"""
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--home", required=True, help="A new one.")
    options = parser.parse_args()
    loading = median(watch("-c", LOAD.format(MODEL)).seconds for _ in range(3))
    flags = ["--config=cpu-text", "--set=expert.kind=head", f"--home={options.home}"]
    usage = watch(*CFR, "learn", *options.data, *flags)
    print(f"Loading: {loading:.1f} s. Learning: {usage}, {usage.seconds / loading:.1f}× as long.")


if __name__ == "__main__":
    main()
