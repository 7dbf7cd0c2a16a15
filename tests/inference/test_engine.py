import random

import peft
import pytest
import torch

from cfr_ray import DataError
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
from cfr_ray.workflows.preflight import read_adapter
from tests import tiny
from tests.plain import Plain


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


@pytest.fixture(scope="module")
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


def test_requests_that_join_and_leave_a_mixed_batch_answer_as_plain_peft(engine, llava, adapters):
    chance, expert_set = random.Random(1), expert_set_of(adapters)
    cases = [
        (
            chance.choice(["base", *adapters]),
            " ".join(chance.sample(tiny.WORDS.split(), chance.randint(1, 12))),
            [tiny.png(seed=n)] * chance.randint(0, 2),
            chance.randint(1, 14),
        )
        for n in range(24)
    ]
    requests = [request(expert_set, *case[:3], max_tokens=case[3]) for case in cases]
    assert run_staggered(engine, requests) >= 3
    plain = {name: Plain(llava, adapters.get(name)) for name in ("base", *adapters)}
    expected = [plain[name].answer(q, images, max_tokens=n) for name, q, images, n in cases]
    assert [each.generation.text.strip() for each in requests] == expected
    assert len(set(expected)) > 15


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LlamaConfig", {}),
        ("MistralConfig", {"sliding_window": 6}),
        ("Qwen3Config", {"head_dim": 8}),
        ("Gemma3TextConfig", {"head_dim": 8, "sliding_window": 6}),
    ],
)
def test_other_chat_architectures_work_by_naming_them(kind, options, tmp_path, runner_for):
    folder = tiny.save_chat_model(tmp_path, kind, **options)
    runner = runner_for(folder)
    runner.verify()
    questions = ["what", "say the word of this sign", "how many red bin is this a sign of"]
    requests = [request(expert_set_of({}), question=question) for question in questions]
    run_staggered(Engine(lambda: runner, GenerateSettings()), requests)
    expected = [Plain(folder).answer(question, max_tokens=12) for question in questions]
    assert [each.generation.text.strip() for each in requests] == expected


@pytest.mark.parametrize("routed", [True, False])
def test_an_expert_for_answers_alone_has_the_logits_of_an_uncached_run(
    engine, runner, llava, adapters, tmp_path, routed
):
    late = tiny.save_adapter(llava, tmp_path, 5, **tiny.activated(llava))
    expert_set = expert_set_of({"late": late, "a": adapters["a"]})
    cases = [("what", []), ("say the word of this sign", [tiny.png()]), ("how many", [tiny.png()])]
    requests = [request(expert_set, "late", *case, max_tokens=1) for case in cases]
    for each in () if routed else requests:
        each.route = Route({"late": 1.0}, {}, 0.0)
    read, logits = [], []
    with (
        runner.model.decoder.norm.register_forward_hook(lambda _, __, x: read.append(x.shape[1])),
        runner.model.head.register_forward_hook(lambda _, __, out: logits.append(out)),
    ):
        engine.run(requests)
    plain = Plain(llava, late)
    with torch.no_grad():
        expected = [plain.model(**plain.inputs(*case), use_cache=False).logits for case in cases]
    torch.testing.assert_close(logits[0], torch.stack([each[0, -1] for each in expected]))
    longest = max(each.generation.row.length for each in requests)
    assert read == ([longest, len(tiny.cue(llava))] if routed else [longest])

    mixed = [request(expert_set, name, *case) for case in cases for name in ("late", "a")]
    run_staggered(engine, mixed)
    answers = [plain.answer(*case, max_tokens=12) for case in cases]
    assert [each.generation.text.strip() for each in mixed[::2]] == answers
    assert answers != [Plain(llava).answer(*case, max_tokens=12) for case in cases]


def test_a_blend_equals_pefts_weighted_sum_of_the_updates(engine, llava, adapters):
    plain = Plain(llava)
    plain.model = peft.PeftModel.from_pretrained(plain.model, adapters["b"], "b")
    plain.model.load_adapter(adapters["c"], "c")
    plain.model.add_weighted_adapter(["b", "c"], [0.6, 0.4], "mix", combination_type="cat")
    plain.model.set_adapter("mix")
    blended, alone = (request(expert_set_of(adapters), "b") for _ in range(2))
    blended.route = Route({"b": 0.6, "c": 0.4}, {}, 1.0)
    engine.run([blended, alone])
    assert blended.generation.text.strip() == plain.answer("what colour", max_tokens=12)
    assert blended.generation.text != alone.generation.text


def test_more_experts_than_fit_in_memory_take_turns(runner_for, llava, adapters, engine):
    reads = []
    small = Engine(
        lambda: runner_for(llava, generate={"max_experts": 2}), GenerateSettings(max_experts=2)
    )
    crowded = [request(expert_set_of(adapters, reads), name) for name in "abcabc"]
    roomy = [request(expert_set_of(adapters), name) for name in "abcabc"]
    small.run(crowded)
    engine.run(roomy)
    assert [r.generation.text for r in crowded] == [r.generation.text for r in roomy]
    assert small.runner.experts.load.cache_info().currsize == 2
    assert 3 < len(reads) <= 6


def test_a_bad_request_fails_alone(engine, adapters, tmp_path):
    expert_set = expert_set_of(adapters | {"lost": tmp_path})
    good = request(expert_set, "a")
    bad = [request(expert_set, images=[b"junk"]), request(expert_set, question="a " * 600)]
    unloadable = request(expert_set, "lost")
    for each in (bad[0], good, bad[1], unloadable):
        engine.submit(each)
    engine.run([])
    assert good.generation.finish_reason and not good.error
    assert [type(each.error) for each in bad] == [DataError, DataError]
    assert unloadable.error


def test_a_cancelled_request_leaves_the_batch_at_the_next_step(engine, runner):
    gone, staying = (request(expert_set_of({}), max_tokens=50) for _ in range(2))
    engine.submit(gone)
    engine.submit(staying)
    engine.step()
    gone.cancelled, sizes = True, []
    with runner.model.head.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        engine.run([])
    assert set(sizes) == {1}
    assert gone.generation.tokens == 1 < staying.generation.tokens


def test_a_seed_repeats_an_answer_whatever_its_batch(engine):
    def draw(*seeds, **options):
        options = {"temperature": 1.0, **options}
        requests = [request(expert_set_of({}), seed=seed, **options) for seed in seeds]
        engine.run(requests)
        return [each.generation.text for each in requests]

    (alone,), together = draw(7), draw(1, 7, 2)
    assert together[1] == alone
    assert len(set(together)) == 3
    assert draw(1, top_p=0.0) == draw(2, temperature=0) == draw(3, temperature=1e-300)


def test_a_stop_string_ends_the_answer_and_is_never_streamed(engine):
    whole = request(expert_set_of({}), max_tokens=30)
    engine.run([whole])
    text = whole.generation.text
    stop = text[10:18]
    engine.submit(cut := request(expert_set_of({}), max_tokens=30, stop=(stop,)))
    while engine.busy:
        engine.step()
        assert text[: text.index(stop)].startswith(cut.generation.text)
    assert (cut.generation.text, cut.generation.finish_reason) == (text[: text.index(stop)], "stop")
