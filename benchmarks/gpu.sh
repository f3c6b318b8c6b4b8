#!/usr/bin/env bash
# Check and time a GPU on a machine without a network. `make gpu-kit` first fills .gpu-kit/, which travels with the tree.
#
#   benchmarks/gpu.sh check [OPTIONS]    the tests that touch the device, then a few layers of two shapes
#   benchmarks/gpu.sh whole [OPTIONS]    a whole generated model of Qwen3-8B's shape
#
# OPTIONS go to benchmarks/device.py. PYTHON names the interpreter, and TMPDIR a disk with 60 GB free.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
mode=${1:-}
if [ "$mode" != check ] && [ "$mode" != whole ]; then
    echo "Give check or whole." >&2
    exit 2
fi
shift
if ! compgen -G '.gpu-kit/bitwright-*.whl' >/dev/null; then
    echo ".gpu-kit/ is empty. Run make gpu-kit where there is a network, and bring that folder along." >&2
    exit 2
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip install -q --no-index --no-deps --no-compile --target "$scratch/site" .gpu-kit/*.whl
# The tree's own source comes first, so that a change needs no new kit. The wheel gives the package's metadata.
export PYTHONPATH="$PWD/src:$scratch/site" PYTHONUNBUFFERED=1

if [ "$mode" = whole ]; then
    "$python" benchmarks/device.py "$scratch/run" --device cuda --whole "$@"
    exit
fi
# A failed test must not cost the timings too, and a stuck one must leave time for them.
status=0
OMP_NUM_THREADS=2 timeout 270 "$python" -m pytest -q -n auto --maxprocesses 6 -p no:cacheprovider -m device \
    tests/solver/test_gptq.py tests/solver/test_codebook.py tests/store/test_pinned.py tests/commands/test_devices.py ||
    status=$?
"$python" benchmarks/device.py "$scratch/run" --device cuda "$@"
exit "$status"
