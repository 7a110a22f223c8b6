# docker build -f launchers/docker/Dockerfile -t rlpipe .                        from a clone, for CPUs
# docker build -f launchers/docker/Dockerfile -t rlpipe --build-arg DEVICE=cuda .  and for NVIDIA GPUs
# The image/ folder that `rlpipe launch cluster=kubernetes` writes serves as the context too.
ARG PYTHON=3.11
FROM python:${PYTHON}-slim-bookworm

# torch's CUDA wheel brings its own libraries, so the host supplies only the driver.
ARG DEVICE=cpu
ARG EXTRAS=""
RUN --mount=type=bind,target=/source,readwrite <<'SCRIPT'
set -eu
case "$DEVICE" in
  cpu) backend=--torch-backend=cpu ;;
  cuda) backend= ;;
  cu[0-9]*) backend=--torch-backend=$DEVICE ;;
  *) echo "DEVICE is cpu, cuda, or a CUDA version such as cu126" >&2; exit 2 ;;
esac
cd /source
pip install --no-cache-dir uv==0.13.15
if [ -f pyproject.toml ]; then
  uv pip install --system --no-cache --compile-bytecode $backend --constraint constraints.txt ".[$EXTRAS]"
else
  uv pip install --system --no-cache --compile-bytecode $backend --requirement requirements.txt ./*.whl
fi
useradd --create-home --uid 1000 rlpipe
install --directory --owner rlpipe --group rlpipe /work /work/outputs
SCRIPT

# A number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /work
ENV HOME=/home/rlpipe PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["rlpipe"]
