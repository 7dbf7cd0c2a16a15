# cfr learn DATA --config cpu
# A 256M vision-language model that learns a few hundred rows in minutes on a laptop.
preset: cpu
method: cf-router
backbone:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 256
train:
  epochs: 3
  min_steps: 100
  batch_size: 4
  learning_rate: 1.5e-4
  projector_learning_rate: 1.0e-3
