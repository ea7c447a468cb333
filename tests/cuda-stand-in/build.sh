#!/usr/bin/env bash
# Fills FOLDER with what the CUDA tests load: NVRTC from NVIDIA's wheel, and the stand-ins for NVIDIA's other libraries.
# Needs g++, objcopy and pip. Does nothing when FOLDER is up to date.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
device=$here/../../kernels/cuda/device
mkdir -p "${1:?usage: build.sh FOLDER}"
cd "$1"
exec 9>lock
flock 9

if [ ! -e libnvrtc.so.12 ]; then
    "$here/fetch-nvrtc.sh" . 12
    ln -f nvrtc-12/nvidia/cuda_nvrtc/lib/{libnvrtc-builtins.so.12.9,libnvrtc.so.12} .
fi

sources=$(cat "$here/build.sh" "$here"/driver/* "$device"/* | sha256sum)
[ "$sources" != "$(cat sources 2>/dev/null)" ] || exit 0

compile() { g++ -std=c++20 -O2 -fPIC -fvisibility=hidden -fcf-protection=none -Wall -Wno-unknown-pragmas "$@"; }
# Not this machine's own instruction set, since the GPU bundle carries these libraries.
arithmetic=(-march=x86-64-v3 -ffp-contract=off -Wno-psabi)
# A misaligned load traps, as it does on a GPU.
compile -c "$here/driver/kernels.cpp" -I"$device" "${arithmetic[@]}" -fno-strict-aliasing \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error
objcopy --rename-section .bss=device_shared kernels.o
compile -shared "$here"/driver/{libcuda,graphs,for_ucx,simt}.cpp kernels.o -Wl,-soname,libcuda.so -o libcuda.so
compile -shared "$here/driver/libnccl.cpp" -L. -lcuda -Wl,-soname,libnccl.so.2 -o libnccl.so.2
for major in 12 13; do
    compile -shared "$here/driver/libcublaslt.cpp" "${arithmetic[@]}" -DMAJOR=$major -L. -lcuda \
        -Wl,-soname,libcublasLt.so.$major -o libcublasLt.so.$major
done
compile -shared "$here/driver/libnvml.cpp" -o libnvidia-ml.so.1
compile -shared "$here/driver/peermem.cpp" -L. -lcuda -o peermem.so
echo "$sources" >sources
