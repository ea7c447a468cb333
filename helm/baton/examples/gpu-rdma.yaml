# GPUs, with KV pages over RDMA. These values render and validate, but have never run on such hardware.
# Pages go straight between GPUs (GPUDirect) if the nodes have nvidia-peermem or dma-buf. A worker on several GPUs
# would pass them through host memory, so each has one.
image:
  # docker build -f deploy/Dockerfile --target gpu -t baton:0.1.0-gpu .
  tag: 0.1.0-gpu
model: /models/Qwen3-14B
servedModelName: qwen3-14b
modelVolume:
  claim: models
workers:
  gpus: 1
  resources:
    requests: {cpu: 8, memory: 128Gi}
    limits: {cpu: 16, memory: 128Gi}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # On RoCE a pod also needs an interface on the card. Name your Multus network, or set hostNetwork.
  # podAnnotations: {k8s.v1.cni.cncf.io/networks: roce}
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
