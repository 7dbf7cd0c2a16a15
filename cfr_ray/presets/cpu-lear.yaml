# cfr learn DATA --config cpu-lear
# Image classification on a laptop. Each domain keeps its own blocks, so none drifts.
method: lear
backbone:
  model: facebook/dinov2-small
  image_size: 112
lear:
  isolate: true
train:
  epochs: 3
  batch_size: 32
  learning_rate: 1.0e-3
encode:
  batch_size: 32
router:
  kind: gaussian
  reject_rate: 0
