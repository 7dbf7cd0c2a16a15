# cfr learn DATA --config gpu-small
# Qwen3-VL 4B, whose weights take 9 GB, for one GPU of 16 to 24 GB.
preset: gpu-small
method: cf-router
backbone:
  model: Qwen/Qwen3-VL-4B-Instruct
  image_size: 640
  max_tokens: 2048
expert:
  rank: 16
  alpha: 32
  dropout: 0.05
train:
  epochs: 2
  min_steps: 100
  batch_size: 16
  learning_rate: 2.0e-4
  projector_learning_rate: 2.0e-5
encode:
  batch_size: 4
generate:
  # A ceiling. The key-value cache, which follows the free memory, admits as many as fit.
  batch_size: 64
  max_experts: 8
serve:
  max_requests: 512
cluster:
  gpus_per_worker: 1
