#!/usr/bin/env bash
# Reruns the launchers' heavy checks, each with the real tool:
#   sudo TOOLS=DIR KUBERAY_CRDS=DIR tests/launch/check.sh [PYTEST ARGUMENTS]
# They run in namespaces of their own, with loopback as the only network, and leave no process behind.
#
# Needs, besides `make install`:
#   apt-get install iproute2 redis-server shellcheck slurm-client slurmctld slurmd
#   .venv/bin/pip install google-api-python-client
#   micromamba create -p "$TOOLS" -c conda-forge docker-compose etcd kubernetes-client kubernetes-server \
#     terraform terraform-provider-aws terraform-provider-helm
#   KUBERAY_CRDS: the folder ray-operator/config/crd/bases of a clone of KubeRay
set -euo pipefail
cd "$(dirname "$0")/../.."

export RLPIPE_LAUNCH_CHECKS=1
export PATH="$PATH:/usr/sbin:${TOOLS:?names the conda environment}/bin"
export TERRAFORM_PLUGINS="$TOOLS/plugins"
export KUBERAY_CRDS="${KUBERAY_CRDS:?names the folder with the CRDs}"
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY

# Slurm resolves no name unless there is an address besides 127.0.0.1.
# shellcheck disable=SC2016
exec unshare --net --uts --pid --fork --mount-proc --kill-child bash -c '
  ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost || exit
  "$0" -m pytest -m slow tests/launch "$@"
  exit' "${PYTHON:-.venv/bin/python}" "$@"
