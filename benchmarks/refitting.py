"""Whether a LoRA should train again with its validation rows, once those have chosen its steps.

Both LoRAs are scored on the other half of the training rows, so no test row is read.

python benchmarks/refitting.py text/banking text/travel --config cpu-text
"""

import argparse
import tempfile
from pathlib import Path

from cfr_ray import Agent
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.registry.tracking import runs_tagged

SETTINGS = {"expert.kind": "lora", "data.holdout": 0.5, "router.reject_rate": 0}


def best_step(home: Path, domain: str) -> int:
    registry = Registry(Home(home), "default")
    run = next(runs_tagged(registry, "cfr.domain", domain))
    with registry.mlflow() as client:
        losses = client.get_metric_history(run.info.run_id, "validation_loss")
    return min(losses, key=lambda loss: loss.value).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--config", required=True)
    options = parser.parse_args()

    def accuracy(home: Path, data: Path, settings: dict[str, object]) -> float:
        overrides = SETTINGS | {"train.deepspeed": False, "train.refit_rows": 0} | settings
        learned = Agent(home=home).learn(data, config=options.config, overrides=overrides)
        return learned.evaluation.matrix[-1][0]

    print("domain, best step, accuracy without its validation rows, with them")
    for data in options.data:
        with tempfile.TemporaryDirectory() as folder:
            without = accuracy(Path(folder, "first"), data, {})
            steps = best_step(Path(folder, "first"), data.name)
            again = {"train.validation": 0, "train.min_steps": steps, "train.max_steps": steps}
            with_them = accuracy(Path(folder, "second"), data, again)
        print(f"{data.name}, {steps}, {without:.1f}, {with_them:.1f}", flush=True)


if __name__ == "__main__":
    main()
