# docker build -f deploy/Dockerfile -t baton:0.1.0 .
# docker build -f deploy/Dockerfile -t baton:0.1.0-gpu --target gpu .
#
# The first two bases must be Debian or Ubuntu, and the runtime's C library no older than the builder's.
ARG BUILD_IMAGE=rust:1.95.0-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2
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

FROM ${RUNTIME_IMAGE} AS cpu
# Routers need `ffmpeg` for files of video and audio. It is left out by default, since it brings many libraries.
ARG EXTRA_PACKAGES=
# etcd is here so that the chart and the compose file need no second image.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl etcd-client etcd-server ibverbs-providers libcap2-bin libucx0 ${EXTRA_PACKAGES} \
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

FROM ${MICROMAMBA_IMAGE} AS gpu-libraries
# 12 works with every driver from 525 on, and 13 needs 580.
ARG CUDA=12
USER root
COPY kernels/cuda/requirements-cuda${CUDA}.txt /tmp/requirements.txt
# Debian's UCX lacks CUDA. conda-forge's has it, and verbs too.
RUN micromamba create --quiet --yes --prefix /opt/ucx --channel conda-forge ucx=1.22 "cuda-version=${CUDA}" \
    && ls /opt/ucx/lib/ucx/libuct_cuda.so.0 /opt/ucx/lib/ucx/libuct_ib.so.0 \
    && micromamba create --quiet --yes --prefix /opt/pip --channel conda-forge python=3.12 pip \
    && /opt/pip/bin/pip install --quiet --no-cache-dir --no-deps --target /opt/wheels --requirement /tmp/requirements.txt

FROM cpu AS gpu
USER root
COPY --from=gpu-libraries /opt/ucx /opt/ucx
COPY --from=gpu-libraries /opt/wheels /usr/local/lib/baton
# Through the loader's cache, because with-locked-memory drops LD_LIBRARY_PATH. NCCL then uses the same verbs as UCX.
RUN apt-get purge -y ibverbs-providers libibverbs1 libucx0 \
    && echo /opt/ucx/lib >/etc/ld.so.conf.d/00-ucx.conf \
    && ldconfig
# GKE mounts the driver there, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

# The default target.
FROM cpu
