# docker build -f deploy/Dockerfile -t baton:0.1.0 .
#
# Both bases must be Debian or Ubuntu, and the runtime's C library no older than the builder's. For GPUs, take a CUDA
# runtime image, which has NVRTC and NCCL.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
# `prebuilt` takes target/release/baton as it is.
ARG BINARY=compiled

FROM ${BUILD_IMAGE} AS compiled
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential libprotobuf-dev protobuf-compiler
WORKDIR /src
COPY . .
RUN cargo build --release --locked --workspace --bin baton && install -s "${CARGO_TARGET_DIR:-target}/release/baton" /baton

FROM scratch AS prebuilt
COPY target/release/baton /baton

FROM ${BINARY} AS binary

FROM ${RUNTIME_IMAGE}
# etcd is here so that the chart and the compose file need no second image.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl etcd-client etcd-server ibverbs-providers libcap2-bin libucx0 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && install /usr/bin/setpriv /usr/local/bin/with-locked-memory \
    && setcap cap_ipc_lock+ep /usr/local/bin/with-locked-memory \
    && useradd --uid 10001 --home-dir /tmp --no-create-home baton \
    && install -d -o baton -g baton /downloads
COPY --from=binary /baton /usr/local/bin/baton
COPY LICENSE /usr/share/doc/baton/copyright
ENV HOME=/tmp HF_HOME=/downloads
USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["baton"]
CMD ["--help"]
