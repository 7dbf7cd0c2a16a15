# cfr learn DATA --config cpu-text
# A 135M chat model for domains without images.
preset: cpu-text
method: cf-router
backbone:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
expert:
  rank: 16
  alpha: 32
router:
  image_embedder: null
train:
  epochs: 1
  min_steps: 100
  batch_size: 4
  learning_rate: 1.0e-3
