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
  gradient_checkpointing: true
encode:
  batch_size: 16
generate:
  batch_size: 32
cluster:
  gpus_per_worker: 1
