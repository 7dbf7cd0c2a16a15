"""The default router beside the paper's, on a learned agent's moments and test rows.

python benchmarks/routing.py text --home HOME --out-of-scope FILE
python benchmarks/routing.py images --home HOME
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from learned import Learned, in_order
from sklearn.metrics import roc_auc_score

from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.evaluation.scorers import exact_match
from cfr_ray.inference.engine import Engine, Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.methods.base import load_method
from cfr_ray.models.hardware import local_device
from cfr_ray.routing.familiarity import distance_quantiles
from cfr_ray.routing.moments import Features, Moments, stack
from cfr_ray.routing.router import Router

ROUTERS = {"default": {}, "paper's ridge": {"kind": "ridge", "reject_rate": 0}}
SMALL, CLOSE = 30, 0.6
# Model-written. A domain with one fixed question gets other sentences, and the rest other frames.
REWORDINGS = {
    "Which traffic sign is this?": [
        "What does the road sign in this photo say?",
        "Name this sign.",
        "I am driving and see this. What is it telling me?",
    ],
    "What is the condition of this tomato leaf?": [
        "Does my plant look sick, and with what?",
        "Give a diagnosis for the leaf.",
        "What is going on with this foliage?",
    ],
}
FRAMES = ["Have a look at this and tell me: {}", "hey, {} thanks", "Could you help me out? {}"]


class Bench:
    def __init__(self, home: str) -> None:
        self.agent = Learned(home)
        settings = self.agent.release.manifest.settings
        self.engine = Engine(load_method(settings).runner(local_device()), settings.generate)
        self.tests = {name: record.features for name, record in self.agent.records.items()}

    def features(self, samples: list[Sample]) -> Features:
        return stack([row.features for row in self.engine.runner.encode(samples)])

    def text(self, out_of_scope: Path) -> None:
        lines = out_of_scope.read_text().splitlines()
        strange = self.features([question_sample(json.loads(x)["question"], []) for x in lines])
        small = {name: self.few_rows(name) for name in self.tests}
        for title, options in ROUTERS.items():
            router = self.agent.router(**options)
            report(title, "routed right", shares(router, self.tests))
            cut = {
                name: shares(
                    self.agent.router(self.agent.moments | {name: few}, **options), self.tests
                )
                for name, few in small.items()
            }
            report(title, f"recall when cut to {SMALL} rows", {n: cut[n][n] for n in cut})
            report(title, "overall, with that domain cut", {n: mean(cut[n]) for n in cut})
            known = [r.familiarity for each in self.tests.values() for r in router.route(each)]
            routes = router.route(strange)
            truth = [1] * len(known) + [0] * len(routes)
            area = roc_auc_score(truth, known + [route.familiarity for route in routes])
            away = 100 * np.mean([route.expert is None for route in routes])
            print(f"{title}: out of scope: AUROC {area:.3f}, turned away {away:.1f}", flush=True)
        report("default", "turned away", shares(self.agent.router(), self.tests, expected=False))
        self.close_calls()

    def few_rows(self, name: str) -> dict[str, Moments]:
        train = self.agent.rows(name)[0]
        rows = train.take(np.random.default_rng(0).choice(len(train), SMALL, replace=False))
        return {
            view: replace(m := Moments.of(x), quantiles=distance_quantiles(m, x, rows.subjects))
            for view, x in self.features(in_order(rows)).items()
        }

    def close_calls(self) -> None:
        expert_set, router = self.agent.release.expert_set(), self.agent.router(blend=CLOSE)
        right: dict[str, list[bool]] = {"top expert": [], "blend": []}
        for name, features in self.tests.items():
            pairs = zip(in_order(self.agent.rows(name)[1]), router.route(features), strict=True)
            close = [(sample, route) for sample, route in pairs if len(route.shares) > 1]
            for way, results in right.items():
                requests = [
                    Request(
                        sample,
                        expert_set,
                        sampling=Sampling(12),
                        route=route if way == "blend" else replace(route, shares={route.expert: 1}),
                    )
                    for sample, route in close
                ]
                self.engine.run(requests)
                answered = zip(requests, close, strict=True)
                results += [exact_match(r.generation.text, s.answers) for r, (s, _) in answered]
        for way, results in right.items():
            print(f"close calls, {way}: {sum(results)} of {len(results)} right")

    def images(self) -> None:
        reworded = {name: self.features(self.reworded(name)) for name in self.tests}
        for title, options in ROUTERS.items():
            router = self.agent.router(**options)
            report(title, "routed right", shares(router, self.tests))
            report(title, "routed right, reworded", shares(router, reworded))
        router = self.agent.router()
        for title, tests in (("turned away", self.tests), ("turned away, reworded", reworded)):
            report("default", title, shares(router, tests, expected=False))
        unseen = {}
        for name, features in self.tests.items():
            others = {other: each for other, each in self.agent.moments.items() if other != name}
            unseen |= shares(self.agent.router(others), {name: features}, expected=False)
        report("default", "turned away if never learned", unseen)

    def reworded(self, name: str) -> list[Sample]:
        samples = []
        for index, sample in enumerate(in_order(self.agent.rows(name)[1])):
            question = sample.question.partition("\n")[0]  # Without the "single word" line.
            options = REWORDINGS.get(question) or [f.format(question.lower()) for f in FRAMES]
            samples.append(question_sample(options[index % len(options)], sample.images))
        return samples


def shares(router: Router, tests: dict[str, Features], expected: bool = True) -> dict[str, float]:
    """Percent of each domain's rows that its expert tops or, if not `expected`, that none takes."""
    return {
        name: 100
        * np.mean([r.nearest == name if expected else not r.expert for r in router.route(rows)])
        for name, rows in tests.items()
    }


def mean(values: dict[str, float]) -> float:
    return float(np.mean(list(values.values())))


def report(router: str, title: str, values: dict[str, float]) -> None:
    each = ", ".join(f"{name} {value:.1f}" for name, value in values.items())
    print(f"{router}: {title}: {mean(values):.1f} ({each})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["text", "images"])
    parser.add_argument("--home", required=True)
    parser.add_argument("--out-of-scope", type=Path)
    arguments = parser.parse_args()
    bench = Bench(arguments.home)
    bench.text(arguments.out_of_scope) if arguments.kind == "text" else bench.images()
