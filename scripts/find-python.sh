#!/bin/sh
# Prints the first interpreter that is at least the release in .python-version.
# The candidates are the arguments, or by default that release and then any newer one on PATH.
set -eu

required=$(cat "$(dirname "$0")/../.python-version")
check="import sys; sys.exit(sys.version_info < tuple(map(int, '$required'.split('.'))))"
[ $# -gt 0 ] || set -- "python$required" python3 python3.15

# In the checkout, a version manager's python3 follows .python-version, and fails if that release is absent.
cd /
for candidate; do
    if "$candidate" -c "$check" 2>/dev/null; then
        exec "$candidate" -c 'import sys; print(sys.executable)'
    fi
done
echo "owlbench needs Python $required or later, and none of these is: $*. Install it, or set PYTHON." >&2
exit 1
