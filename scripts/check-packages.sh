#!/bin/sh
# Installs owlbench as users do, into empty environments outside the checkout and without constraints.txt:
# the wheel on the newest Python, then the last commit through git, then the client alone.
set -eu
cd "$(dirname "$0")/.."
checkout=$PWD
oldest_python=$(scripts/find-python.sh)
newest_python=$(scripts/find-python.sh python3.15)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE  # only the modules that are imported get compiled, once
export OWLBENCH_CACHE="$scratch/cache" PIP_ONLY_BINARY=:all:

run_demo() {
    rm -rf tour
    full/bin/owlbench demo --out tour > demo.txt
    grep -q "not a benchmark" demo.txt
    test -s tour/report.html
    echo "The demo runs from $1 on $(full/bin/python --version)."
}

"$newest_python" -m venv full
full/bin/pip wheel --quiet --no-deps "$checkout"
full/bin/pip install --quiet --no-compile owlbench-*.whl
run_demo "the wheel"

full/bin/pip install --quiet --no-deps --force-reinstall "git+file://$checkout"
run_demo "a git URL"

"$oldest_python" -m venv client
client/bin/python - "$checkout/client/pyproject.toml" > minimums.txt <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print("\n".join(tomllib.load(file)["project"]["dependencies"]).replace(">=", "=="))
END
client/bin/pip install --quiet --constraint minimums.txt "$checkout/client"
full/bin/owlbench serve --port 0 2> serve.txt &
server=$!
until address=$(sed -n 's/^serving on \([^ ]*\).*/\1/p' serve.txt) && [ -n "$address" ]; do
    kill -0 "$server" || { cat serve.txt >&2; server=; exit 1; }
    sleep 1
done
client/bin/python - "$address" <<'END'
import importlib, pkgutil, sys
import owlbench

for module in pkgutil.walk_packages(owlbench.__path__, "owlbench."):
    importlib.import_module(module.name)
vocabulary = owlbench.Vocabulary.load("tour/vocabularies/photo.yaml")
with owlbench.Client(sys.argv[1]) as client:
    detections = client.detect("tour/data/images/cat.jpg", vocabulary=vocabulary)
assert detections.labels[0] == "cat", detections.labels
owlbench.draw("tour/data/images/cat.jpg", detections)
END
echo "The client detects on its own, with the oldest dependencies that it declares."
