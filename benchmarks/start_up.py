"""What a head, a small `learn` and a small `predict` cost, in units of L.

    python benchmarks/start_up.py DATA LABELS

L is importing transformers and loading the model of preset `cpu`. DATA is a domain with one image a
row. A tiny domain is 8 of its rows, and one step. LABELS is a text domain, for a head.
Each figure is a median of whole commands.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

from learned import distinct_rows, write_rows
from watching import CFR, PLAIN, watch

ROWS, FURTHER = 8, 4
SETTINGS = ["backbone.dtype=float32", "train.dtype=float32", "train.max_steps=1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("labels")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    samples, rounds = distinct_rows(options.data), []
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, "home")
        files = [
            write_rows(samples[n * ROWS :][:ROWS], Path(folder, f"tiny{n}", "train.jsonl"))
            for n in range(1 + FURTHER)
        ]
        asked = write_rows(samples[:3], Path(folder, "asked", "rows.jsonl"))

        def learn(*domains: Path, settings: list[str] = SETTINGS) -> float:
            shutil.rmtree(home, ignore_errors=True)
            flags = [f"--set={setting}" for setting in settings]
            usage = watch(*CFR, "learn", *domains, "--config=cpu", f"--home={home}", *flags)
            print(f"{len(domains)} domain(s): {usage}", flush=True)
            return usage.seconds

        for _ in range(options.rounds):
            head = learn(options.labels, settings=["expert.kind=head"])
            loading, several, one = (
                watch(PLAIN, "load", 256, "float32"),
                learn(*files),
                learn(files[0]),
            )
            flags = [f"--home={home}", f"--out={folder}/out.jsonl", "--set=generate.max_tokens=8"]
            flags.append("--release=challenger")
            predicting = watch(*CFR, "predict", asked, *flags)
            further = (several - one) / FURTHER
            rounds.append((loading.seconds, head, one, further, predicting.seconds))
    loading, *others = map(median, zip(*rounds, strict=True))
    print(f"L: {loading:.1f} s")
    titles = "A head", "A first tiny learn", "Each further tiny domain", "predict on 3 rows"
    for title, seconds in zip(titles, others, strict=True):
        print(f"{title}: {seconds:.1f} s, {seconds / loading:.2f} L")


if __name__ == "__main__":
    main()
