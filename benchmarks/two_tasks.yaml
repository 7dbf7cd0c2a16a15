# python benchmarks/two_tasks.py vqa/Sci fields
# One pass over the rows, so that a LoRA is learned in minutes on one core.
preset: cpu
train:
  epochs: 1
