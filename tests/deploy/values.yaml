# The suite's cluster has one small node and no route out.
model: /models/smol
servedModelName: smol
image: {repository: localhost/baton, tag: earlier, pullPolicy: Never}
router:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  settings: {disaggregate: always, max-body-bytes: 16777216}
workers:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {cpu: 1, memory: 1500Mi}
prefill: {pp: 2, hosts: 2}
decode:
  replicas: 2
etcd:
  replicas: 3
  resources:
    requests: {cpu: 10m}
