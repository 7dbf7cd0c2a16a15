"""`python -m cfr_ray.workflows.job STEP HOME AGENT JOB [URL SETTINGS]`, as a queue starts it."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import cast

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.registry.home import Home
from cfr_ray.registry.teacher_files import endpoint_for
from cfr_ray.runtime.process import collect_garbage_rarely
from cfr_ray.serving.jobs.runners import Step
from cfr_ray.serving.jobs.store import JobStore

if __name__ == "__main__":
    collect_garbage_rarely()
    # A server's processes block this signal, and a child inherits that.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    from cfr_ray.workflows.job.steps import run_step

    step, folder, agent, identity, *judge = sys.argv[1:]
    home = Home(Path(folder), os.environ.get("MLFLOW_TRACKING_URI") or None)
    teacher = None
    if judge:
        url, settings = judge
        teacher = endpoint_for(home, agent, url, TeacherSettings.model_validate_json(settings))
    run_step(JobStore(home, agent), identity, cast(Step, step), teacher)
    gc.freeze()  # Python would spend seconds on the libraries' objects before it exits.
