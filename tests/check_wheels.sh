#!/usr/bin/env bash
# Checks that the plain install resolves to wheels on each Python that pyproject.toml allows, on Linux and on Apple
# silicon. It needs uv and the package index, and installs nothing. Arguments go to `uv pip compile`:
#   tests/check_wheels.sh --extra minatar --constraint constraints.txt   # what `make train` installs
set -euo pipefail
cd "$(dirname "$0")/.."

read -r first beyond < <(sed -En 's/^requires-python = ">=3\.([0-9]+),<3\.([0-9]+)"$/\1 \2/p' pyproject.toml)
export MACOSX_DEPLOYMENT_TARGET=${MACOSX_DEPLOYMENT_TARGET:-15.0}  # OpenCV's wheels need it
# Hydra pins a version of this that has no wheel. It is pure Python, so it builds without a compiler.
source_only=antlr4-python3-runtime

status=0
for ((minor = first; minor < beyond; minor++)); do
  for platform in x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin; do
    resolve=(uv pip compile --quiet --python-version "3.$minor" --python-platform "$platform")
    # Two steps, since pip takes the newest release even if only an older one has a wheel.
    if pins=$("${resolve[@]}" pyproject.toml "$@") &&
      "${resolve[@]}" - --no-deps --only-binary :all: --no-binary "$source_only" <<<"$pins" >/dev/null; then
      echo "ok      3.$minor $platform"
    else
      echo "FAILED  3.$minor $platform"
      status=1
    fi
  done
done
exit "$status"
