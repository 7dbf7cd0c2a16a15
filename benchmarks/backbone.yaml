# Preset cpu with a free LoRA for every domain, routed on the backbone's views.
preset: cpu
expert: {kind: lora, closed: false}
router: {text_embedder: null, image_embedder: null, reject_rate: 0.005}
train: {validation: 0, min_steps: 0}
