# cfr learn RS Med AD Sci Fin --config internvl-dcl
# The DCL benchmark's settings on a later InternVL than the paper's, which transformers cannot load.
preset: internvl-dcl
method: cf-router
backbone:
  model: OpenGVLab/InternVL3-8B-hf
  max_tokens: 2048
expert:
  kind: lora
  closed: false
  rank: 32
  alpha: 64
  dropout: 0.05
  projector: true
train:
  min_steps: 0
  validation: 0
  epochs: 1
  batch_size: 64
  micro_batch_size: 4
  learning_rate: 1.0e-4
  projector_learning_rate: 2.0e-5
  schedule: cosine
  warmup: 0.03
  weight_decay: 0
  zero_stage: 2
  gradient_checkpointing: true
router:
  text_embedder: null
  image_embedder: null
  kind: ridge
  ridge: 0.1
  reject_rate: 0
generate:
  max_tokens: 128
domains:
  RS:
    data.scorer: dcl-rs
    data.description: Remote sensing, from satellite and aerial images
  Med:
    train.epochs: 3
    data.scorer: dcl-med
    data.description: Medicine, from clinical images and pathology slides
  AD:
    data.scorer: dcl-ad
    data.description: Driving, from road scenes and traffic signs
  Sci:
    train.epochs: 2
    data.scorer: dcl-sci
    data.description: Science, from diagrams, maps and textbook problems
  Fin:
    data.scorer: dcl-fin
    data.description: Finance, from charts and reports
