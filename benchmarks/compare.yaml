# cfr compare RS Med AD Sci Fin --config benchmarks/compare.yaml
# Preset cpu, cut down so that all nine methods fit in about an hour on one core.
preset: cpu
backbone: {dtype: bfloat16}
train: {epochs: 1}
generate: {max_tokens: 24}
domains:
  RS: {data.description: Aerial photographs}
  Med: {data.description: Medical scans and X-rays}
  AD: {data.description: Traffic signs}
  Sci: {data.description: Plant leaves and their diseases}
  Fin: {data.description: Charts and graphs}
