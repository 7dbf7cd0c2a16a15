"""Extraction: valid JSON, field F1, and how well a field's confidence tells right from wrong.

python benchmarks/extraction.py fields --config cpu-text
python benchmarks/receipts.py receipts && python benchmarks/extraction.py receipts --config cpu
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from halves import read_rows
from sklearn.metrics import roc_auc_score

from cfr_ray import Agent
from cfr_ray.evaluation.scorers import best_match
from cfr_ray.extraction.leaves import object_in, spelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--config", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--home", help="Keeps the agent.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        agent = Agent(home=options.home or Path(folder, "home"), progress=True)
        overrides = dict(each.split("=", 1) for each in options.set)
        agent.learn(options.data, config=options.config, overrides=overrides)
        scores = agent.evaluate(release="challenger", rows=Path(folder, "rows.jsonl"))
        rows = read_rows(Path(folder, "rows.jsonl"))
    answered, name = [row for row in rows if row["expert"]], scores.domains[0]
    valid = sum(object_in(row["answer"]) is not None for row in answered)
    print(f"{len(answered)} of {len(rows)} rows are answered, {valid} with valid JSON.")
    on_those = 100 * fmean(row["score"] for row in answered)
    print(f"Field F1: {scores.matrix[-1][0]:.1f}, or {on_those:.1f} on those.")
    print(f"Wholly right: {scores.wholly_right[name]:.1f}")
    print(", ".join(f"{path} {accuracy:.0f}" for path, accuracy in scores.fields[name].items()))
    pairs = [
        (is_right, confidence)
        for row in answered
        if "fields" in row
        for path, is_right in best_match(row["answer"], [row["reference"]]).given.items()
        if (confidence := row["fields"][spelled(path)]["confidence"]) is not None
    ]
    right, sure = zip(*pairs, strict=True)
    print(
        f"{len(pairs)} fields have a confidence, of {fmean(sure):.1%} on average, and "
        f"{fmean(right):.1%} are right. AUROC: {roc_auc_score(right, sure):.3f}"
    )


if __name__ == "__main__":
    main()
