#!/usr/bin/env bash
# fetch-nvrtc.sh FOLDER MAJOR
# Installs NVIDIA's wheel of NVRTC for CUDA 12 or 13 into FOLDER/nvrtc-MAJOR, unless it is there.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
site=nvrtc-${2:?usage: fetch-nvrtc.sh FOLDER MAJOR}
mkdir -p "$1"
cd "$1"
exec 8>"$site.lock"
flock 8
[ ! -d "$site" ] || exit 0

python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$site.partial" \
    "$(grep ^nvidia-cuda-nvrtc "$here/../../kernels/cuda/requirements-cuda$2.txt")"
mv "$site.partial" "$site"
