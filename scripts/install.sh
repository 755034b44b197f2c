#!/bin/sh
# Installs owlbench into .venv, with the extras in $1 (such as "[test]"), at the versions in constraints.txt.
#
# PYTHON           the interpreter for a new .venv; default: scripts/find-python.sh
# TORCH_INDEX_URL  the package index for torch, and for the extras' torchvision; default: pip's own
set -eu
cd "$(dirname "$0")/.."

install_wheels() {
    # Without --only-binary, pip would spend minutes compiling a package that has no wheel.
    .venv/bin/python -m pip install --only-binary :all: --constraint constraints.txt "$@" && return
    echo "The install failed. If pip found no matching distribution above, that package has no wheel for" >&2
    echo "$(.venv/bin/python --version) on this platform: delete .venv, and set PYTHON to Python $(cat .python-version)." >&2
    exit 1
}

if [ ! -x .venv/bin/python ]; then
    python=$(scripts/find-python.sh ${PYTHON:+"$PYTHON"})
    "$python" -m venv .venv
fi
if ! scripts/find-python.sh "$PWD/.venv/bin/python" >/dev/null 2>&1; then
    echo ".venv has $(.venv/bin/python --version), and owlbench needs $(cat .python-version) or later; delete .venv." >&2
    exit 1
fi

if [ -n "${TORCH_INDEX_URL:-}" ]; then
    install_wheels --no-deps --index-url "$TORCH_INDEX_URL" torch ${1:+torchvision}
elif [ "$(uname)" = Linux ] && ! ls .venv/lib/python*/site-packages/torch >/dev/null 2>&1; then
    echo "On Linux, pip's default torch brings CUDA's libraries: a download of about 3 GB, and 6 GB on disk."
    echo "Without a GPU you can press Ctrl-C, and set TORCH_INDEX_URL to PyTorch's index of CPU builds."
    echo
fi
install_wheels --editable ".${1:-}"
