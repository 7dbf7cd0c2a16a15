# serve run serve/config.yaml       from the project's root, on a running Ray
# serve deploy serve/config.yaml    on a cluster that has cfr-ray installed
http_options:
  host: 127.0.0.1  # For 0.0.0.0, set CFR_API_KEY on the cluster. Without it, callers get 403.
  port: 8000
applications:
  - name: cfr
    route_prefix: /
    import_path: cfr_ray.serving.application:build
    args:
      # home: /absolute/path   Else the cluster's MLFLOW_TRACKING_URI or CFR_HOME.
      agent: default
      release: champion
      # upstream: http://vllm:8000   Let that vLLM server generate.
      # learn: true   Take fine-tuning jobs. The agent must have a release.
      # teacher: https://api.example.com/v1   With `log`, and `teacher.model` under `set`.
      set:
        serve.min_replicas: 1
        serve.max_replicas: 2
  # Each further agent needs a name and a prefix of its own.
  # - name: cfr-xray
  #   route_prefix: /xray
  #   import_path: cfr_ray.serving.application:build
  #   args: {agent: xray}
