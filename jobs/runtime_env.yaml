# ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/learn.py DATA
# The cluster needs cfr-ray's dependencies. The package itself travels in the working directory.
working_dir: .
excludes: [.venv, .git, cfr-home, docs, tests]
env_vars:
  MLFLOW_DISABLE_TELEMETRY: "true"
  HF_HUB_DISABLE_TELEMETRY: "1"
