# cfr learn DATA --config cpu-lear
# Image classification on a laptop. Each domain keeps its own blocks, so none drifts.
preset: cpu-lear
method: lear
backbone:
  model: facebook/dinov2-small
  image_size: 112
lear:
  isolate: true
  blocks: 1
  backbone_learning_rate: 1.0e-5  # With isolate false, 3.0e-6 does best.
train:  # Gentle, since on a few hundred rows more training only spoils the probe that it starts from.
  epochs: 1
  batch_size: 32
  learning_rate: 2.0e-5
encode:
  batch_size: 32
router:
  kind: gaussian
  reject_rate: 0
