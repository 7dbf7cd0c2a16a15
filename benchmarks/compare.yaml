# cfr compare RS Med AD Sci Fin --config benchmarks/compare.yaml
# Preset cpu with a third of its steps, since the comparison trains four times what `learn` does.
preset: cpu
train: {epochs: 1, zero_stage: 0}
generate: {max_tokens: 24}
domains:
  RS: {data.description: Aerial photographs}
  Med: {data.description: Medical scans and X-rays}
  AD: {data.description: Traffic signs}
  Sci: {data.description: Plant leaves and their diseases}
  Fin: {data.description: Charts and graphs}
