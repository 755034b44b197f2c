#!/bin/bash
# Builds the Dockerfile without a Docker engine, and checks the image: it starts as its own user, passes its
# health check, detects, and exits 0 on SIGTERM. Arguments go to `buildah build`, such as --build-arg.
#
# Needs root, and Debian's buildah, debootstrap and jq. It takes some minutes and 25 GB, so CI leaves it out.
# The base image is a stand-in, made from this machine's Debian release, Python, certificates and pip settings.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(scripts/find-python.sh "python$(cat .python-version)")
prefix=$("$python" -c 'import sys; print(sys.base_prefix)')
scratch=$(mktemp -d -p /var/tmp)
export BUILDAH_ISOLATION=chroot
# A private store, so that the stand-in never takes the name of a real image on this machine.
buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run")

clean_up() {
    [[ -z ${server_pid:-} ]] || kill -KILL "$server_pid" 2>/dev/null || true
    wait
    "${buildah[@]}" rm --all >/dev/null
    umount "$scratch/storage/overlay" 2>/dev/null || true
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

build_base_image() {
    local base root mirror packages
    base=$("${buildah[@]}" from scratch)
    root=$("${buildah[@]}" mount "$base")
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $1" | head -n 1)
    # The libraries that the official image installs for Python's standard modules.
    packages=ca-certificates,libbz2-1.0,libexpat1,libffi8,liblzma5,libsqlite3-0,netbase
    debootstrap --variant=minbase --include="$packages" "$1" "$root" "$mirror" >/dev/null
    [[ $prefix != /usr ]] || { echo "needs a Python with a prefix of its own, not Debian's" >&2; exit 1; }
    cp -a "$prefix/." "$root/usr/local"
    ln -sf "python$(cat .python-version)" "$root/usr/local/bin/python"
    chroot "$root" ldconfig
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
    [[ ! -f /etc/pip.conf ]] || cp /etc/pip.conf "$root/etc"
    "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
        --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$base"
    "${buildah[@]}" commit --quiet --rm "$base" "docker.io/library/$2" >/dev/null
}

# Reads an array of the image's configuration, such as Entrypoint, into the variable named by $1.
read_config() {
    mapfile -t "$1" < <("${buildah[@]}" inspect --type image owlbench | jq -r ".Docker.config.$2[]")
}

base_name=$(sed -n "s/^FROM \(python:[^ ]*\)$/\1/p" Dockerfile | sed "s/\${PYTHON}/$(cat .python-version)/")
build_base_image "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$base_name"
"${buildah[@]}" build --format docker --pull-never --tag owlbench "$@" .

container=$("${buildah[@]}" from owlbench)
read_config entrypoint Entrypoint
read_config arguments Cmd
read_config health_check 'Healthcheck.Test[1:]'
# The chroot shares this machine's network, so the server listens on loopback, on ports that are free.
read -r port health_port < <("$python" -c '
import socket
print(*(each.getsockname()[1] for each in [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]))')
run=("${buildah[@]}" run --env OWLBENCH_HOST=127.0.0.1 --env "OWLBENCH_PORT=$port"
    --env "OWLBENCH_HEALTH_PORT=$health_port" --env OWLBENCH_TOKEN=check-image)
for name in $(compgen -e HF_HUB_ || true); do
    run+=(--env "$name=${!name}")
done
run+=("$container" --)

[[ $("${run[@]}" id -u) == 10001 ]]
"${run[@]}" "${health_check[@]}" 2>/dev/null && { echo "the health check passes with no server" >&2; exit 1; }
"${run[@]}" sh -c 'echo $$; exec "$@"' sh "${entrypoint[@]}" "${arguments[@]}" > "$scratch/pid" &
runner_pid=$!
deadline=$((SECONDS + 600))
until server_pid=$(head -n 1 "$scratch/pid") && "${run[@]}" "${health_check[@]}" 2>/dev/null; do
    kill -0 "$runner_pid" && ((SECONDS < deadline)) || { echo "the server never became healthy" >&2; exit 1; }
    sleep 3
done

photo=$("${run[@]}" python -c 'from owlbench_server import SAMPLES; print(SAMPLES / "images" / "cat.jpg")')
"${run[@]}" "${entrypoint[@]}" detect "$photo" -p cat -p dog --server "127.0.0.1:$port" --json |
    jq --exit-status '.images[0].detections[0].label == "cat"' >/dev/null

kill -TERM "$server_pid"
wait "$runner_pid"
server_pid=
echo "The image builds, starts as user 10001, passes its health check, detects, and exits 0 on SIGTERM."
