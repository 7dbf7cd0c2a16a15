"""The default router beside the paper's, on a learned agent's moments and test rows.

python benchmarks/routing.py text --home HOME --out-of-scope FILE
python benchmarks/routing.py images --home HOME
"""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from learned import Learned, in_order
from sklearn.metrics import roc_auc_score

from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample, Turn, question_sample
from cfr_ray.evaluation.scorers import exact_match
from cfr_ray.heads.training_labels import TrainingLabels
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.results import Answer
from cfr_ray.routing.moments import Features, Moments, load_moments, stack
from cfr_ray.routing.router import Router
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.encode import Split, encode
from cfr_ray.stages.reduce import reduce_moments

ROUTERS = {"default": {}, "paper's ridge": {"kind": "ridge", "reject_rate": 0}}
SMALL, FEW_PHOTOS, CLOSE = 30, 48, 0.6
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
FOLLOW_UPS = ["and in euros?", "what about tomorrow?", "why?", "and for my wife?", "the second one"]
FRAMES = ["Have a look at this and tell me: {}", "hey, {} thanks", "Could you help me out? {}"]


class Bench:
    def __init__(self, home: str) -> None:
        self.agent = Learned(home)
        settings = self.agent.release.manifest.settings
        self.executor = InProcess()
        self.model = self.executor.model(settings)
        self.engine, self.expert_set = self.model.engine, self.agent.release.expert_set()
        has_prompts = all("prompt" in each for each in self.agent.moments.values())
        self.routers = ROUTERS if has_prompts else {"default": {}}
        self.tests = {name: record.features for name, record in self.agent.records.items()}

    def features(self, samples: list[Sample]) -> Features:
        rows = self.model.embedders.views(samples)
        if len(self.routers) > 1:
            encoded = self.engine.runner.encode(samples)
            rows = [each.features | row for each, row in zip(encoded, rows, strict=True)]
        return stack(rows)

    def answered(self, samples: list[Sample]) -> list[Answer]:
        requests = [Request(sample, self.expert_set) for sample in samples]
        self.engine.run(requests)
        return [request.answer() for request in requests]

    def text(self, out_of_scope: Path) -> None:
        lines = out_of_scope.read_text().splitlines()
        strange = self.features([question_sample(json.loads(x)["question"], []) for x in lines])
        small = {name: self.few_rows(name) for name in self.tests}
        for title, options in self.routers.items():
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
        self.conversations()
        if any(domain.by_head for domain in self.agent.release.manifest.domains):
            self.confidence()
        else:
            self.close_calls()

    def conversations(self) -> None:
        """Each test row after an exchange from another domain, and a follow-up after each row."""
        tests = {name: in_order(self.agent.rows(name)[1]) for name in self.tests}
        chance, changed, followed = random.Random(0), {}, {}
        for name, samples in tests.items():
            others = [sample for other in tests if other != name for sample in tests[other]]
            changed[name] = self.features(
                [after(chance.choice(others), s.question) for s in samples]
            )
            followed[name] = self.features([after(s, chance.choice(FOLLOW_UPS)) for s in samples])
        router = self.expert_set.router
        report("default", "routed right after another domain's exchange", shares(router, changed))
        report("default", "a follow-up stays with its domain", shares(router, followed))

    def confidence(self) -> None:
        samples = [sample for name in self.tests for sample in in_order(self.agent.rows(name)[1])]
        pairs = zip(self.answered(samples), samples, strict=True)
        found = [(exact_match(a.answer, s.answers), a.confidence) for a, s in pairs if a.expert]
        right, sure = np.array(found, float).T
        tenths = np.array_split(np.argsort(sure), 10)
        error = np.mean([abs(right[each].mean() - sure[each].mean()) for each in tenths])
        print(f"confidence: AUROC {roc_auc_score(right, sure):.3f}, calibration error {error:.3f}")

    def few_rows(self, name: str, count: int = SMALL) -> dict[str, Moments]:
        """The moments of a domain that has only some of its rows."""
        train, router = self.agent.rows(name)[0], self.expert_set.router
        rows = train.take(
            np.sort(np.random.default_rng(0).choice(len(train), count, replace=False))
        )
        with tempfile.TemporaryDirectory() as folder:
            context = Context(self.executor, Location.of(folder), Progress(shown=False))
            splits = [Split(rows, False, len(self.routers) > 1)]
            (split,) = encode(context, self.agent.release.manifest.settings, "", splits)
            pending = reduce_moments(
                self.executor,
                split,
                rows,
                embedded=router.settings.embedded_views,
                labels=TrainingLabels.of(rows, count).labels,
            )
            return load_moments(pending.result().moments)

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
        for title, options in self.routers.items():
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
        foreign, own = {}, {}
        for name in self.tests:
            router = self.agent.router({name: self.few_rows(name, FEW_PHOTOS)})
            away = shares(router, self.tests, expected=False)
            own[name], foreign[name] = away.pop(name), mean(away)
        report("default", f"other domains' photos turned away by {FEW_PHOTOS} rows", foreign)
        report("default", f"own photos turned away by {FEW_PHOTOS} rows", own)
        self.lora_alone()

    def lora_alone(self) -> None:
        """The same experts, with no head."""
        readout = {n: replace(each, head=None) for n, each in self.expert_set.readout.items()}
        without, accuracy = replace(self.expert_set, readout=readout), {}
        for domain in (each for each in self.agent.release.manifest.domains if each.is_trained):
            accuracy[domain.name] = domain.score.accuracy
            if domain.by_head:
                samples = in_order(self.agent.rows(domain.name)[1])
                routes = without.router.route(self.tests[domain.name])
                requests = [
                    Request(s, without, route=r) for s, r in zip(samples, routes, strict=True)
                ]
                self.engine.run(requests)
                pairs = zip(requests, samples, strict=True)
                right = [exact_match(r.generation.text, s.answers) for r, s in pairs]
                accuracy[domain.name] = 100 * np.mean(right)
        report("default", "accuracy by LoRA alone", accuracy)

    def reworded(self, name: str) -> list[Sample]:
        samples = []
        for index, sample in enumerate(in_order(self.agent.rows(name)[1])):
            question = sample.question.partition("\n")[0]  # Without the "single word" line.
            options = REWORDINGS.get(question) or [f.format(question.lower()) for f in FRAMES]
            samples.append(question_sample(options[index % len(options)], sample.images))
        return samples


def after(earlier: Sample, question: str) -> Sample:
    turns = Turn.of("assistant", earlier.answers[:1]), Turn.of("user", [question])
    return replace(earlier, turns=(*earlier.turns, *turns))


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
