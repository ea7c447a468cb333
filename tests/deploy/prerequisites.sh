# shellcheck shell=bash
# shellcheck disable=SC2034  # The suites use these variables.
# Sourced by the suites in this folder, which need root.

# shellcheck source=scripts/prerequisites.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/prerequisites.sh"
((EUID == 0)) || die "this suite needs root"

here=$root/tests/deploy
cache=${XDG_CACHE_HOME:-$HOME/.cache}/baton
binary=$test_binary
image=localhost/baton:test
PATH=$PATH:$cache/kubernetes/bin
[[ -x $binary ]] || die "$binary is missing: run scripts/test first"

need_kubernetes_tools() {
    [[ ! -x $cache/kubernetes/bin/helm ]] || return 0
    command -v micromamba >/dev/null || die "this suite needs micromamba, to install Kubernetes and Helm from conda-forge"
    micromamba create -q -y -p "$cache/kubernetes" -c conda-forge \
        kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 coredns docker-compose
}

# Needs no daemon and no overlay mount, and keeps its images apart from the user's.
builder() {
    BUILDAH_ISOLATION=chroot buildah --storage-driver vfs --root "$cache/images" --runroot "$cache/images-run" "$@"
}

step() {
    echo "---- $* (${SECONDS}s)"
}

# expect WHAT PATTERN TEXT
expect() {
    grep -qE -- "$2" <<<"$3" || die "$1: expected /$2/ in: $3"
}
