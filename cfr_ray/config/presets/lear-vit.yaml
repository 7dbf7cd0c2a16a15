# cfr learn DATA --config lear-vit
# The LEAR authors' set-up, but for the KL's weight:
# two ViT-B/16 whose last three blocks are shared by all domains.
preset: lear-vit
method: lear
backbone:
  model: google/vit-base-patch16-224
lear:
  isolate: false
  blocks: 3
  width: 500
  pooling: class
  taps: 0
  probe_start: false
  backbone_learning_rate: 0.03
  mi_weight: 1
  kl_weight: 0.001  # The poster's KL is a sum over 768 features. At 1, it stops the learning.
  hsic_weight: 1
train:
  optimizer: sgd
  learning_rate: 0.03
  schedule: constant
  warmup: 0
  clip: 0
  batch_size: 32
  epochs: 2
encode:
  batch_size: 32
router:
  kind: gaussian
  reject_rate: 0
