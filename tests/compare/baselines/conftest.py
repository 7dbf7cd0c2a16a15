import pytest

from cfr_ray.compare.baselines.table import suite_for
from cfr_ray.compare.experiment import CachedExperiment
from cfr_ray.compare.experiment_data import ExperimentData
from cfr_ray.compare.method_runner import MethodRunner
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.location import Location
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.call_settings import CallSettings
from cfr_ray.workflows.inputs import Inputs
from cfr_ray.workflows.learn.checks import check_domains
from cfr_ray.workflows.learn.flags import LearnFlags


class Bench:
    """The stages of one `compare`, without its registry. What a test trains, the next reuses."""

    def __init__(self, folder, domains, config, overrides):
        call = CallSettings.of(None, RequestedSettings.of(config, overrides), lambda: False)
        context = Context(InProcess(), Location.of(folder / "scratch"), Progress(shown=False))
        with Inputs() as inputs:
            checked = check_domains(context, inputs.domains(domains), call, LearnFlags())
        self.settings, self.names = call.common, [domain.name for domain in checked]
        kept, described = Location.of(folder / "kept"), dict.fromkeys(self.names)
        self.data = ExperimentData(
            context, self.settings, checked, described, None, kept, validates=False
        )
        self.model, self.rate = (
            context.executor.model(self.settings),
            call.common.train.learning_rate,
        )
        self.entries, scorers = (
            suite_for(self.settings).entries,
            dict.fromkeys(self.names, Scorer()),
        )
        self.measure = MethodRunner(self.data, self.entries, [self.rate], 6, scorers).measure

    def experiment(self, method):
        return CachedExperiment(self.data, 6, method, self.rate)

    def build(self, method, *, afresh=False):
        return self.entries[method].build(self.experiment(f"{method} again" if afresh else method))

    def test_rows(self, domain):
        return self.data.scored(domain, "test")


@pytest.fixture(scope="session")
def bench_on(tmp_path_factory):
    return lambda *arguments: Bench(tmp_path_factory.mktemp("bench"), *arguments)
