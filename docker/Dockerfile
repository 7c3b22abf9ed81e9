# From the repository's root:
#   docker build -f docker/Dockerfile -t tuner:cpu .
#   docker build -f docker/Dockerfile -t tuner:cuda --build-arg TORCH=cuda .
# torch's CUDA wheels carry their own libraries, so both images have the same base.
FROM python:3.11-slim-bookworm

# g++ is for loop.compile, git for the commit on record, and wget for KubeRay's health probes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tuner
COPY constraints.txt ./
ARG TORCH=cpu
RUN if [ "$TORCH" = cpu ]; then export PIP_INDEX_URL=https://download.pytorch.org/whl/cpu; fi \
    && pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md ./
COPY tuner tuner
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[examples]"

RUN useradd --create-home --uid 1000 tuner && install --directory --owner tuner /runs
USER 1000
WORKDIR /home/tuner
COPY --chown=1000 search_spaces search_spaces
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
CMD ["tune-run", "search_spaces/digits/search.yaml", "--storage", "/runs"]
