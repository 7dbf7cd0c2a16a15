# cfr learn DATA --config gpu
# Qwen3-VL 8B, for a GPU of 40 GB or more.
preset: gpu
method: cf-router
backbone:
  model: Qwen/Qwen3-VL-8B-Instruct
  image_size: 896
  max_tokens: 4096
expert:
  rank: 32
  alpha: 64
  dropout: 0.05
train:
  epochs: 2
  min_steps: 100
  batch_size: 16
  learning_rate: 2.0e-4
  projector_learning_rate: 2.0e-5
encode:
  batch_size: 16
generate:
  # A ceiling. The key-value cache, which follows the free memory, admits as many as fit.
  batch_size: 128
  max_experts: 16
serve:
  max_requests: 1024
cluster:
  gpus_per_worker: 1
