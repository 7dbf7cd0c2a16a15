# cfr learn DATA --config gpu-lear
# Image classification on a GPU: cpu-lear with DINOv2 base, at the 224 pixels of its pretraining.
preset: gpu-lear
method: lear
backbone:
  model: facebook/dinov2-base
  image_size: 224
lear:
  isolate: true
  blocks: 1
  backbone_learning_rate: 1.0e-5
train:
  epochs: 1
  batch_size: 32
  learning_rate: 2.0e-5
encode:
  batch_size: 64
router:
  kind: gaussian
  reject_rate: 0
cluster:
  gpus_per_worker: 1
