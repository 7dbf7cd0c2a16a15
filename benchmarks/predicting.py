"""`cfr predict` on all of an agent's test rows beside the baseline, start-up included.

    python benchmarks/predicting.py --home HOME

The agent was learned with backbone.yaml. Both sides have its dtype, and the same threads.
"""

import argparse
import tempfile
from pathlib import Path

from learned import Learned, in_order, write_rows
from plain import read_rows
from watching import CFR, PLAIN, watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", required=True)
    agent = Learned(parser.parse_args().home)
    manifest = agent.release.manifest
    samples = [row for domain in manifest.domains for row in in_order(agent.rows(domain.name)[1])]
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(samples, Path(folder, "rows.jsonl"))
        outs = f"{folder}/ours.jsonl", f"{folder}/plain.jsonl"
        release = f"--home={agent.home}", "--release=challenger"
        ours = watch(*CFR, "predict", file, f"--out={outs[0]}", *release)
        export = agent.export(Path(folder, "export"))
        plain = watch(
            PLAIN, "predict", export, file, manifest.settings.generate.max_tokens, outs[1]
        )
        pairs = list(zip(*map(read_rows, outs), strict=True))
    print(f"cfr-ray: {ours}\nBaseline: {plain}")
    same = sum(a["answer"] == b["answer"] for a, b in pairs)
    print(f"We are {plain.seconds / ours.seconds:.2f}× as fast. {same} of {len(pairs)} agree.")


if __name__ == "__main__":
    main()
