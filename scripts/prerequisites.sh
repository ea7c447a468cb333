# shellcheck shell=bash
# Sourced by the other scripts: finds the checkout, and installs what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")
# shellcheck disable=SC2034  # The test suites start it. It has overflow checks and debug assertions.
test_binary=${BATON_TEST_BINARY:-$target/debug/baton}
venv=$root/.venv
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin

die() {
    echo "error: $*" >&2
    exit 1
}

# Installs those of the given Debian packages that are missing.
need_packages() {
    local package missing=() as_root=()
    if ! command -v apt-get >/dev/null; then
        echo "note: there is no apt-get here, so these Debian packages' equivalents are up to you: $*" >&2
        return
    fi
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing ${missing[*]}" >&2
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "run this as root first: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    # apt fails if another is running, and two stages of CI may be.
    flock --close "$root/scripts" "${as_root[@]}" apt-get update -qq
    flock --close "$root/scripts" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# A C compiler for the TLS library, protoc for etcd's client, and Rust.
need_build_tools() {
    need_packages build-essential ca-certificates curl libprotobuf-dev protobuf-compiler
    if ! command -v cargo >/dev/null; then
        echo "Installing Rust into ~/.cargo and ~/.rustup" >&2
        curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
    fi
}

# A virtual environment in .venv with the packages of the given requirements files.
need_python() {
    local file
    if [[ ! -x $venv/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
        python3 -m venv "$venv"
    fi
    for file; do
        "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$root/$file"
    done
}

# need_cuda_libraries BINARY: where there is an NVIDIA driver, installs the libraries that this `baton` does not find.
# They go into ../lib/baton, where it looks by itself.
need_cuda_libraries() {
    local report major folder name wanted=()
    report=$(env -u BATON_ETCD "$1" doctor 2>/dev/null) || true
    major=$(sed -n 's/^ok *cuda *a driver for CUDA \([0-9]*\).*/\1/p' <<<"$report")
    grep -qE '^(note|PROBLEM) +(nvrtc|cublaslt|nccl) ' <<<"$report" || return 0
    ((major <= 13)) || major=13
    folder=$(realpath -m "$1/../../lib/baton")
    for name in nvrtc cublas nccl; do
        # pip cannot add to the folder, so what it already holds is installed again.
        grep -E "^ok +$name" <<<"$report" | grep -qvF " at $folder/" ||
            wanted+=("$(grep "^nvidia.*$name" "$root/kernels/cuda/requirements-cuda$major.txt")")
    done
    echo "Installing ${wanted[*]} into $folder" >&2
    need_python
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --upgrade --target "$folder" "${wanted[@]}" ||
        echo "warning: NVIDIA's libraries could not be installed; \`$1 doctor\` shows what is missing" >&2
}

# need_conda FOLDER PACKAGE: installs a package of conda-forge's into that folder under target/.
need_conda() {
    [[ -d $target/$1/bin ]] && return
    command -v micromamba >/dev/null || die "install micromamba, so that $2 can be fetched from conda-forge"
    micromamba create --quiet --yes --prefix "$target/$1" --channel conda-forge "$2"
}

# Debian does not package it.
need_grpcurl() {
    PATH=$PATH:$target/grpcurl/bin
    command -v grpcurl >/dev/null || need_conda grpcurl grpcurl
}

# Always the whole workspace: any other choice would build the dependencies again, with other features.
workspace() {
    local verb=$1
    shift
    (cd "$root" && CARGO_TARGET_DIR=$target cargo "$verb" --locked --workspace "$@")
}

# `cargo test` alone would not build the `baton` that the cluster tests start.
build_tests() {
    workspace build --bins --tests
}

# need_matches COMMAND...: the command lists tests as libtest does, and must list at least one.
need_matches() {
    local listed
    listed=$("$@") || die "cannot list the tests: $*"
    grep -q ': test$' <<<"$listed" || die "no test matches: $*"
}

# run_tests [ARGUMENTS OF CARGO TEST...]: libtest itself would pass a filter that matches nothing.
run_tests() {
    local argument common=() filters=() is_value=false filter separator=(--)
    for argument; do
        if $is_value || [[ $argument == -* ]]; then common+=("$argument"); else filters+=("$argument"); fi
        [[ $argument != -- ]] || separator=()
        is_value=false
        [[ ! $argument =~ ^(--(test|bin|example|skip|test-threads|exclude|package|color|format|jobs)|-[pj])$ ]] || is_value=true
    done
    for filter in "${filters[@]:-}"; do
        need_matches workspace test --quiet "${common[@]}" "${separator[@]}" --list "$filter"
    done
    workspace test --no-fail-fast "${common[@]}" "${separator[@]}" "${filters[@]}"
}
