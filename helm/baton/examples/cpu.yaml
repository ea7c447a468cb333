# A small model on CPU nodes, with pages kept on each pod's scratch disk.
model: HuggingFaceTB/SmolLM2-360M-Instruct
workers:
  resources:
    requests: {cpu: 4, memory: 6Gi}
    limits: {cpu: 4, memory: 6Gi}
  settings:
    device: cpu
decode:
  replicas: 2
  settings:
    speculate: ngram
cache:
  folder: {enabled: true, size: 10Gi}
