import gc
import os
import shutil
from contextlib import closing
from pathlib import Path

# Before any library is imported: nothing here may reach a cluster, a server or a cloud.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "CFR_HOME", "CFR_API_KEY", "CFR_TEACHER_KEY"):
    os.environ.pop(name, None)
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",  # Two workers share two cores, and a sum's last bits depend on it.
    OMP_WAIT_POLICY="passive",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LANGSMITH_TRACING="false",
)

import psutil  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from cfr_ray import Agent, Settings  # noqa: E402
from cfr_ray.registry import embedded  # noqa: E402
from cfr_ray.runtime import executors  # noqa: E402
from cfr_ray.runtime.in_process import InProcess  # noqa: E402
from cfr_ray.runtime.on_ray import OnRay  # noqa: E402
from cfr_ray.runtime.process import collect_garbage_rarely  # noqa: E402
from tests import tiny  # noqa: E402

collect_garbage_rarely()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
SHORT_WAITS = [
    "serving.access.stored_keys._PATIENCE_SECONDS",
    "serving.dispatcher._RECENT_STATE_SECONDS",
    "serving.dispatcher._STATE_SECONDS",
    "serving.jobs.queue._CANCEL_SECONDS",
    "serving.request_log._FEEDBACK_SECONDS",
    "serving.request_log._FLUSH_SECONDS",
    "feedback.log.writer._STALL_SECONDS",
    "teacher.client._CONNECT_SECONDS",
]
"""After each of these, a server goes on without what it was waiting for."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of two workers, one has the shared Ray, and the other starts servers and whole commands."""
    for item in items:
        needs = set(item.fixturenames)
        if "ray_cluster" in needs:
            group = "shared Ray"
        elif {"server", "trained"} <= needs or item.get_closest_marker("own_ray"):
            group = "own Ray"
        elif "embedded" in needs:
            group = "embedded"
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest groups go first.
    items.sort(key=lambda item: "Ray" not in item.get_closest_marker("xdist_group").args[0])


def pytest_collection_finish():
    """The imported libraries last the whole run, so no collection needs to walk through them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def patient_servers():
    """A busy machine must not change a reply. A test of one of these limits sets its own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in SHORT_WAITS:
            patch.setattr(f"cfr_ray.{name}", 120)
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    """What a test draws must not depend on the tests that its worker ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def stages_in_process():
    """The stages run in the test's own process, unless it asks for Ray."""
    with pytest.MonkeyPatch.context() as patch:
        real = executors.new_executor
        patch.setattr(executors, "new_executor", lambda here: here)
        yield real


@pytest.fixture(autouse=True)
def real_models_are_freed():
    """Their reference cycles would keep them until a rare collection, at over 1 GB each."""
    before = psutil.Process().memory_info().rss
    yield
    if psutil.Process().memory_info().rss > before + 500e6:
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def one_empty_store(tmp_path_factory):
    """Each new home copies the first one's database, which spares it all of MLflow's migrations."""
    build, empty = embedded._replace, tmp_path_factory.mktemp("store") / "mlflow.db"

    def copy_or_migrate(database, source):
        if source or not empty.exists():
            build(database if source else empty, source)
        if not source:
            shutil.copyfile(empty, draft := database.with_name("mlflow.db.draft"))
            draft.replace(database)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedded, "_replace", copy_or_migrate)
        yield


@pytest.fixture(scope="session")
def ray_cluster():
    from cfr_ray.runtime.ray_session import ray_session

    with ray_session():
        yield


@pytest.fixture(scope="session")
def ray_executor(ray_cluster):
    with closing(OnRay()) as executor:
        yield executor


@pytest.fixture
def on_ray(ray_cluster, monkeypatch):
    """Every stage runs on Ray, as it does where a cluster is named."""
    monkeypatch.setattr(executors, "new_executor", lambda here: OnRay())


@pytest.fixture
def as_for_users(ray_cluster, stages_in_process, monkeypatch):
    """Small stages run in this process, and the others on the shared Ray."""
    monkeypatch.setattr(executors, "new_executor", stages_in_process)


@pytest.fixture(scope="session")
def runner_for():
    def load(model, backbone=None, **sections):
        settings = Settings(
            backbone={"model": str(model), **(backbone or {})},
            cluster={"gpus_per_worker": 0},
            **sections,
        )
        return InProcess().model(settings).engine.runner

    return load


@pytest.fixture(scope="session")
def runner(runner_for, llava):
    return runner_for(llava)


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny.save_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the benchmark data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    return {
        "bins": tiny.write_domain(root / "bins", "which bin is this", ["yes", "no", "word"]),
        "colour": tiny.write_domain(root / "colour", "what colour", ["red", "green", "blue"]),
        "mixed": tiny.write_domain(
            root / "mixed", "say how many", ["a", "of", "the"], images="some", train=11
        ),
    }


@pytest.fixture(scope="session")
def trained(tmp_path_factory, llava, domains):
    """Release 1 knows bins, and release 2 colour as well. Tests only read this agent.

    The first domain's training rows are gone before the second is learned.
    """
    root = tmp_path_factory.mktemp("trained")
    bins = shutil.copytree(domains["bins"], root / "bins")
    home = root / "a home"
    first = {"backbone.model": llava, **tiny.LASTING, **tiny.TRAINING}
    Agent(home=home).learn(bins, config="cpu", overrides=first)
    (bins / "train.jsonl").unlink()
    agent = Agent(home=home)
    agent.learn(domains["colour"], overrides=tiny.TRAINING)
    return agent


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    return Path(trained.export(tmp_path_factory.mktemp("exports") / "agent").folder)


@pytest.fixture
def agent(trained, tmp_path):
    """A copy of `trained`, to change."""
    return Agent(home=shutil.copytree(trained.home, tmp_path / "home"))
