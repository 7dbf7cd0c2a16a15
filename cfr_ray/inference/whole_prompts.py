"""A plain `Runner` as a `ChunkedRunner`: it reads each prompt whole, and always has room."""

from collections.abc import Sequence

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Mix, Weights
from cfr_ray.errors import InputError
from cfr_ray.inference.isolation import isolating
from cfr_ray.inference.runner import ChunkedRunner, Generation, Runner, Sampling


class WholePrompts(ChunkedRunner):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._new: list[Generation] = []
        self._started: list[Generation] = []

    def encode(self, samples: Sequence[Sample], **options: bool) -> list[Encoded]:
        return self._runner.encode(samples, **options)

    def teach(self, rows: Sequence[Encoded], expert: Weights) -> None:
        self._runner.teach(rows, expert)

    def verify(self) -> None:
        self._runner.verify()

    def prepare(self, row: Sample | Encoded, mix: Mix, sampling: Sampling) -> Generation:
        if sampling.must_call:
            raise InputError("This agent cannot call tools.")
        return Generation(Encoded({}), mix, sampling, state=row)

    def admit(self, generation: Generation) -> bool:
        self._new.append(generation)
        return True

    def keep(self, generations: Sequence[Generation]) -> None:
        self._new = [each for each in self._new if each in generations]
        self._started = [each for each in self._started if each in generations]
        if not self._started:
            self._runner.advance([])

    def step(self, tokens: int) -> int:
        new, self._new = self._new, []
        try:
            self._runner.advance(self._started)
        except Exception as error:  # Its state may be half updated, so there is no second try.
            for generation in self._started:
                generation.error = error
        for generation, failure in isolating(self._start, new):
            generation.error = failure
        self._started += new
        for generation in self._started:
            if generation.finish_reason and not generation.error:
                _conform(generation)
        return 0

    def allowance(self, running: int) -> int:
        return 2**20

    def cost(self, row: Encoded) -> int:
        return 0

    def _start(self, generations: Sequence[Generation]) -> None:
        samples = [each.state for each in generations if isinstance(each.state, Sample)]
        rows = iter(self._runner.encode(samples, views=False) if samples else ())
        for each in generations:
            each.row = next(rows) if isinstance(each.state, Sample) else each.state
        self._runner.start(generations)


def _conform(generation: Generation) -> None:
    """Such a runner knows nothing of constraints, so its finished answer is put into shape."""
    sampling = generation.sampling
    if sampling.logprobs is not None and not generation.logprobs:
        generation.warnings.append("This agent gives no logprobs.")
    if sampling.tools:
        generation.warnings.append("This agent cannot call tools, so they were left out.")
    if constraint := sampling.constraint:
        if fitting := constraint.first_fitting([generation.text]):
            generation.text = fitting[1]
        else:
            message = f"This agent's answer, {generation.text!r:.80}, does not fit the"
            generation.error = InputError(f"{message} {constraint.title}.")
