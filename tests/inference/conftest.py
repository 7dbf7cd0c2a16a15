import random
from contextlib import contextmanager

import pytest

from cfr_ray.config.settings import GenerateSettings, RouterSettings
from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sample import question_sample
from cfr_ray.data.weights import Weights
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.routing.router import Route, Router
from cfr_ray.workflows.learn.flags import read_adapter
from tests import tiny


def expert_set_of(adapters, reads=None):
    def reader(name):
        def read():
            (reads if reads is not None else []).append(name)
            return read_adapter(Location.of(adapters[name]))

        return read

    experts = {name: Weights(str(folder), reader(name)) for name, folder in adapters.items()}
    return ExpertSet(1, Router((), RouterSettings(), {}), experts, 128)


def request(expert_set, expert="base", question="what colour", images=(), **sampling):
    sample = question_sample(question, [Picture("image 1", data) for data in images])
    return Request(sample, expert_set, expert, Sampling(**{"max_tokens": 12, **sampling}))


def routed(expert_set, expert="base", *arguments, **sampling):
    """As from the embedders, so that the backbone makes no routing pass."""
    made = request(expert_set, expert, *arguments, **sampling)
    made.route = Route({} if expert == "base" else {expert: 1.0}, {}, 0.0)
    return made


def run_staggered(engine, requests):
    """Submit between steps. Return the most experts that shared one."""
    chance, most = random.Random(0), 0
    for each in requests:
        engine.submit(each)
        for _ in range(chance.randint(0, 3)):
            engine.step()
            most = max(most, len({running.expert for running in engine.running}))
    engine.run([])
    return most


@contextmanager
def passes(runner):
    """Yield a list that gains the number of tokens in each pass of the language model."""
    sizes, _ = [], runner.batch
    norm = runner.model.decoder.norm
    with norm.register_forward_hook(lambda _, __, out: sizes.append(out[..., 0].numel())):
        yield sizes


@pytest.fixture(scope="session")
def adapters(llava, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: tiny.save_adapter(
            llava, root / name, seed, projector=seed == 0, rank=2 + seed, layers=tiny.LAYERS[seed:]
        )
        for seed, name in enumerate("abc")
    }


@pytest.fixture
def engine(runner):
    return Engine(lambda: runner, GenerateSettings(batch_size=5))
