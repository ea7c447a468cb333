# BATON_API_KEY=KEY BATON_CLUSTER_SECRET=SECRET docker compose -f deploy/compose.yaml up --build
name: baton

x-container: &container
  image: baton:0.1.0
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 40s

x-member: &member
  BATON_HOST: 0.0.0.0
  BATON_ETCD: http://etcd:2379
  BATON_CLUSTER_SECRET: ${BATON_CLUSTER_SECRET:?set it to a long random string}

x-worker: &worker
  <<: *container
  depends_on: [etcd]
  environment:
    <<: *member
    BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    BATON_METRICS_PORT: "8003"
    # The workers share this machine's cores and memory.
    BATON_COLOCATED: "2"
    HF_TOKEN:
  volumes: [downloads:/downloads]
  healthcheck:
    test: [CMD, curl, -fsS, "http://127.0.0.1:8003/ready"]
    start_period: 30m

services:
  etcd:
    <<: *container
    entrypoint: [etcd, --data-dir, /tmp/etcd]
    command: [--listen-client-urls, "http://0.0.0.0:2379", --advertise-client-urls, "http://etcd:2379"]

  router:
    <<: *container
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [router]
    environment:
      <<: *member
      BATON_API_KEY: ${BATON_API_KEY:?set it to the key that clients will send}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8000/health"]

  prefill:
    <<: *worker
    command: [worker, --role, prefill]

  decode:
    <<: *worker
    command: [worker, --role, decode, --colocated-index, "1"]

volumes:
  downloads:
