# cfr learn DATA --config gpu-internvl
# InternVL3.5 8B: openly licensed, and strong on charts, documents and science. For a 40 GB GPU.
preset: gpu-internvl
method: cf-router
backbone:
  model: OpenGVLab/InternVL3_5-8B-HF
  max_tokens: 4096
expert:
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
serve:
  max_requests: 1024
cluster:
  gpus_per_worker: 1
