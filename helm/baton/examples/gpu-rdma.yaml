# GPUs, with KV pages over RDMA. These values render and validate, but have never run on such hardware.
# The image needs NVRTC and NCCL: build it with a CUDA runtime image as RUNTIME_IMAGE.
model: /models/Qwen3-32B
servedModelName: qwen3-32b
modelVolume:
  claim: models
workers:
  gpus: 2
  tp: 2
  resources:
    requests: {cpu: 8, memory: 256Gi}
    limits: {cpu: 16, memory: 256Gi}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  settings:
    max-prefill-tokens: 4096
prefill:
  replicas: 2
decode:
  replicas: 2
transport: rdma
rdma:
  enabled: true
  resource: rdma/hca
etcd:
  replicas: 3
serviceMonitor:
  enabled: true
