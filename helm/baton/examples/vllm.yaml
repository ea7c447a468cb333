# Baton's routers in front of vLLM, with one GPU for each pod. For SGLang, change the kind, the image and the settings.
model: Qwen/Qwen3-8B
engine:
  kind: vllm
  image: vllm/vllm-openai:v0.32.0
workers:
  gpus: 1
  resources:
    requests: {cpu: 8, memory: 32Gi}
    limits: {cpu: 8, memory: 32Gi}
  # These are the engine's own flags.
  settings: {max-model-len: 32768, max-num-seqs: 128}
router:
  settings: {engine-slots: 128}
decode:
  replicas: 2
