# A hub name such as HuggingFaceTB/SmolLM2-360M-Instruct. With `modelVolume`, also a folder such as
# /models/my-model.
model: ""
# The name that requests use. Empty for `model`.
servedModelName: ""
# What replies and `baton rollout` call these weights. Empty for a digest.
weightVersion: ""
# A Jinja template in place of the model's, best given with --set-file.
chatTemplate: ""
# How the model writes tool calls and reasoning. Empty to tell from its template.
toolCallParser: ""
reasoningParser: ""

# Workers of another version under the same served name, as in docs/operate/releases.md. Run `baton rollout hold` first,
# or they take requests as soon as they are ready. Each role has one replica, and otherwise the values of the model's own
# workers; `workers` and the roles here win over those.
canary:
  enabled: false
  # Empty for the model's own.
  model: ""
  revision: ""
  weightVersion: ""

# More models behind the same endpoint, each with workers of its own; `model` may then be empty. Each takes the seven
# values above, `revision`, `workers` and the roles, which win over those below. For example:
#   coder: {model: Qwen/Qwen2.5-Coder-7B-Instruct, servedModelName: coder, decode: {replicas: 4}}
models: {}

# What the names of the release's objects start with. Empty for the release's name, with -baton if it lacks that word.
fullnameOverride: ""

image:
  # Built from deploy/Dockerfile.
  repository: baton
  # Empty for the chart's appVersion.
  tag: ""
  # Such as sha256:4f0e…. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

hub:
  # A branch, tag or commit of the model.
  revision: ""
  # A Secret whose key `token` is a hub token, for gated models.
  tokenSecret: ""
  # A PersistentVolumeClaim that keeps downloads between pods. Without it, each pod downloads again.
  cacheClaim: ""

# A folder on each node, or a PersistentVolumeClaim, that workers mount read-only at /models.
modelVolume:
  hostPath: ""
  claim: ""
# The folder from which a trainer's calls may load new weights, such as /models/checkpoints. Empty to allow none.
weightsDir: ""

auth:
  # A Secret with `api-key` and `admin-key`. Empty to generate one, which upgrades keep.
  keysSecret: ""
  # Keys for teams, as in docs/operate/teams.md. An entry without `key` gets a random one, which upgrades keep.
  # For example: [{name: search, weight: 2, tokens_per_minute: 100000}]
  keys: []
  # Or a Secret of your own, whose `keys.yaml` is such a list.
  namedKeysSecret: ""
  # A Secret with the credentials between components; docs/operate/kubernetes.md lists its keys. Empty to generate one.
  internalSecret: ""

# Replaces every pod's security context, which otherwise runs as user and group 10001. On OpenShift, which assigns the
# ids itself, use {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}.
podSecurityContext: {}

# Every `settings` map takes any flag of the command without its dashes, such as `policy: round-robin`. Helm cannot
# check those names; the pod's log warns of a misspelt one. Ports and addresses are the chart's to set.
router:
  replicas: 2
  # The target is each router's use of CPU, in percent of its request. Needs the metrics server.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, target: 70}
  settings: {}
  env: []
  initContainers: []
  # Added to the chart's own, such as a ConfigMap for `config`.
  volumes: []
  volumeMounts: []
  # A kubernetes.io/tls Secret, to serve HTTP and gRPC over TLS. A renewed certificate needs no restart.
  tlsSecret: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Replaces the chart's own, which prefer to spread a component over nodes and zones.
  topologySpreadConstraints: []
  schedulerName: ""

# With vllm or sglang, the prefill and decode pods run that engine in place of Baton's workers, as in
# docs/operate/engines.md. Their `settings` are then the engine's flags, and with prefill.replicas 0 it makes no handoffs.
engine:
  kind: baton
  image: ""
  # Empty for `vllm serve` or `python3 -m sglang.launch_server`.
  command: []

# For a gateway that chooses between this release's routers and others, as in docs/operate/gateways.md.
behindGateway:
  # Hand KV to and from another release, whose auth.internalSecret has the same cluster secret and authority.
  handoffs: false
  # NetworkPolicy peers that match that release's routers and workers.
  handoffPeers: []
  # Publish KV events on port 5557, with replay on 5558. They show prompts to whoever reads them.
  kvEvents: false
  # A subscriber's own address, such as tcp://picker:5557, to connect to instead of listening.
  kvEventsEndpoint: ""
  # NetworkPolicy peers that may read them.
  subscribers: []

# For all roles. `prefill`, `decode` and `encoder` take the same keys, and theirs win.
workers:
  settings: {}
  env: []
  initContainers: []
  volumes: []
  volumeMounts: []
  # Threads follow the CPU limit, and the KV pool the memory limit.
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 4, memory: 8Gi}
  # For each pod. With GPUs, here or in `resources`, workers get --device cuda and need the image's gpu target.
  gpus: 0
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # The node's own network, for RoCE without a second interface. A node then holds one pod of each role, on the ports
  # 8002-8004 for prefill, 8012-8014 for decode and 8022-8023 for encoders. No network policy covers these pods, and
  # etcd's admits any address.
  hostNetwork: false
  # One worker is tp x pp processes, spread equally over `hosts` pods.
  tp: 1
  pp: 1
  hosts: 1
  # For MoE models, as in docs/operate/parallelism.md. With dpAttention, a pod's ranks take the gRPC ports from 20200
  # on, and on the node's network those of decode from 21200 on.
  expertParallel: false
  dpAttention: false
  spareExperts: 0
  # With no GPU to spare for a new pod, use maxSurge 0 and maxUnavailable 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # How long a pod may take to download and load its model.
  startupSeconds: 1800
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  # With rdma.enabled, workers prefer the zone of the others, unless this has a podAffinity of its own.
  affinity: {}
  topologySpreadConstraints: []
  schedulerName: ""

prefill:
  replicas: 1
  # The target is prompt tokens queued on each worker. Needs Baton's metrics in the custom metrics API.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8, target: 4096}

decode:
  replicas: 1
  # The target is requests that wait for pages or a place on each worker.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8, target: 2}

# Workers that encode images, video and audio for the others, as in docs/operate/encoders.md. Each is one process with at
# most one of `gpus`, whatever `workers` says of groups.
encoder:
  replicas: 0
  # The target is open calls on each encoder.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8, target: 16}

# After SIGTERM, how long streams get to finish or move. Grace periods follow from it.
drainSeconds: 25

# auto, rdma, ucx or tcp. rdma needs rdma.enabled.
transport: auto
rdma:
  # Lets workers lock memory, and gives each pod `count` of a device plugin's `resource`.
  enabled: false
  resource: ""
  count: 1
  # Such as [mlx5_0:1]. Empty for those nearest to the worker's GPU.
  devices: []

cache:
  # Host memory for pages beyond a GPU's pool, such as 64Gi.
  hostMemory: ""
  folder:
    enabled: false
    size: 10Gi
    # A PersistentVolumeClaim, which workers may share. Empty for each pod's own scratch space.
    claim: ""
  # A Secret whose key `url` is a redis:// URL.
  redisSecret: ""
  # through, hot or eviction.
  write: through

etcd:
  # 1 or 3 members of its own. They hold nothing that workers would not write again, so they have no volume.
  replicas: 1
  # Empty for Baton's image, which has etcd in it. Another needs sh, seq, grep, cut, etcdctl and etcd 3.4 or later.
  # etcd's own images have no shell; run those yourself, and set `external`.
  image: ""
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  schedulerName: ""
  external:
    # With any URL here, no etcd is installed.
    urls: []
    # A Secret with `ca.crt`; with `clientCertificate`, also `tls.crt` and `tls.key`.
    tlsSecret: ""
    clientCertificate: false
    # A Secret with `username` and `password`.
    loginSecret: ""

service:
  type: ClusterIP
  port: 8000
  grpcPort: 8001
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Added to the chart's own, which lift the buffering, the 1 MB limit and the 60 s timeout of ingress-nginx. Do the
  # same here for any other proxy.
  annotations: {}

gateway:
  # An HTTPRoute for these Gateways.
  parentRefs: []
  hostnames: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the router, and the workers' metrics. Empty for anyone.
  clients: []
  scrapers: []

serviceMonitor:
  enabled: false
  interval: 15s
  # Usage by key is shown only to an admin, unless router.settings has open-key-metrics.
  useAdminKey: false
  labels: {}

# An OTLP/gRPC receiver for traces, such as http://collector:4317.
otlpEndpoint: ""
# text or json.
logFormat: json
# Set on a cluster whose pods have IPv6 addresses.
ipv6: false
