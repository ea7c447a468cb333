#!/usr/bin/env bash
# fetch-nvdisasm.sh FOLDER
# Puts NVIDIA's disassembler at FOLDER/nvdisasm, unless it is there.
set -euo pipefail

mkdir -p "${1:?usage: fetch-nvdisasm.sh FOLDER}"
cd "$1"
exec 8>nvdisasm.lock
flock 8
[ ! -x nvdisasm ] || exit 0

python3 -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target nvdisasm-wheel \
    nvidia-cuda-nvdisasm==13.5.76
mv nvdisasm-wheel/nvidia/cu13/bin/nvdisasm .
rm -r nvdisasm-wheel
