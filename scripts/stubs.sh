#!/bin/sh
# Generates the Python stubs from the proto. With --check, fails if the committed ones differ.
#
# Stubs reject a runtime older than their generator, so the generator has a separate environment,
# pinned to the oldest grpcio and protobuf that owlbench supports.
set -eu
cd "$(dirname "$0")/.."

tools_directory=$PWD/.tools/stubs
if [ ! -x "$tools_directory/bin/protoc-gen-mypy" ]; then
    "$(scripts/find-python.sh)" -m venv "$tools_directory"
    "$tools_directory/bin/pip" install --quiet --only-binary :all: \
        grpcio-tools==1.75.1 protobuf==6.32.1 mypy-protobuf==5.1.0
fi

output_directory=$(mktemp -d)
trap 'rm -rf "$output_directory"' EXIT
PATH=$tools_directory/bin:$PATH python -m grpc_tools.protoc --proto_path=proto \
    --python_out="$output_directory" --grpc_python_out="$output_directory" \
    --mypy_out=quiet:"$output_directory" --mypy_grpc_out=quiet:"$output_directory" \
    owlbench/v1/detection.proto

if [ "${1:-}" != --check ]; then
    cp "$output_directory"/owlbench/v1/* client/owlbench/v1/
elif ! diff --exclude=__init__.py --exclude=__pycache__ \
    "$output_directory/owlbench/v1" client/owlbench/v1; then
    echo "The stubs are out of date. Run scripts/stubs.sh." >&2
    exit 1
fi
