# syntax=docker/dockerfile:1
# FA3 comes prebuilt. DeepGEMM, and FlashInfer under `--attention-backend flashinfer`, build their kernels with the nvcc
# of this devel image.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Triton needs a C compiler and Python's headers; Mooncake, NIXL and NUMA binding need the rest.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ make python3-dev python3-venv \
        ibverbs-providers libcurl4t64 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

# DeepEP between nodes needs GDRCopy's library, unless the host's driver is set up for IBGDA.
ADD https://github.com/NVIDIA/gdrcopy.git#v2.5.1 /usr/src/gdrcopy
RUN make --directory /usr/src/gdrcopy lib_install && ldconfig

RUN python3 -m venv /opt/baton
ENV PATH=/opt/baton/bin:$PATH

ARG EXTRAS=cuda,deepep,kubernetes,mooncake,nixl,tracing
RUN --mount=type=bind,target=/source,rw --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /source/constraints.txt "/source[${EXTRAS}]" sglang-router

# Weights and compiled kernels. Mount a volume here, or each new container fetches and builds them again.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton FLASHINFER_WORKSPACE_BASE=/cache \
    DG_JIT_CACHE_DIR=/cache/deep_gemm

# Nothing stands between the runtime and Baton, which drains on SIGTERM.
ENTRYPOINT []
EXPOSE 30000 8998
CMD ["python", "-m", "baton.check_env"]
