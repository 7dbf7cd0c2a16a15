"""What a LoRA keeps when `--extend` adds many rows of only a few of its answers.

python benchmarks/extending.py text/banking text/travel --folder runs
"""

from collections import Counter

from halves import learned, parser, read_rows

ANSWERS, ROWS = 3, 120


def main() -> None:
    given = parser(__doc__).parse_args()
    agent, rest = learned(given.data, given.folder, "lora", "extended")
    before = agent.evaluate().matrix[-1]
    print("domain, accuracy before, after")
    for at, (name, rows) in enumerate(rest.items()):
        few = dict(Counter(row["answer"] for row in rows).most_common(ANSWERS))
        every = read_rows(given.data[at] / "train.jsonl")
        more = [row for row in every if row["answer"] in few][:ROWS]
        done = agent.learn({name: more}, extend=True, overrides={"train.deepspeed": False})
        agent.rollback()
        print(f"{name}, {before[at]:.1f}, {done.evaluation.matrix[-1][at]:.1f}", flush=True)


if __name__ == "__main__":
    main()
