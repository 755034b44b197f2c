#!/bin/sh
# Installs buf, grpcurl and a Dockerfile linter into .tools/bin, for the checks and the tests.
# A tool that is already on PATH is symlinked. Installing the others requires micromamba and npm.
set -eu
cd "$(dirname "$0")/.."

tools_directory=$PWD/.tools
mkdir -p "$tools_directory/bin"

install_conda_package() {
    micromamba create --quiet --yes --prefix "$tools_directory/$1" --channel conda-forge "$1=$2"
}

install_npm_package() {
    required_version=$(cat .node-version)
    if [ "$(node --print 'parseInt(process.versions.node)')" -lt "$required_version" ]; then
        echo "$1 requires Node.js $required_version or later, not $(node --version)." >&2
        exit 1
    fi
    npm install --silent --ignore-scripts --global --prefix "$tools_directory/$1" "$1@$2"
}

# Usage: ensure_tool NAME VERSION INSTALL_FUNCTION
ensure_tool() {
    [ -x "$tools_directory/bin/$1" ] && return
    if ! program=$(command -v "$1"); then
        "$3" "$1" "$2"
        program=$tools_directory/$1/bin/$1
    fi
    ln -sf "$program" "$tools_directory/bin/$1"
}

ensure_tool buf 1.66.0 install_conda_package
ensure_tool grpcurl 1.9.3 install_conda_package
ensure_tool dockerfile-utils 0.16.3 install_npm_package
