# From the repository's root:  docker build -f deploy/Dockerfile -t torchserve-envelopes .
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless tini \
    && rm -rf /var/lib/apt/lists/*

# For NVIDIA GPUs: --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" torch

ARG EXTRAS=serve,huggingface
COPY setup.py pyproject.toml README.md /src/
COPY envelopes /src/envelopes
COPY torchserve_hooks /src/torchserve_hooks
RUN pip install --no-cache-dir "/src[${EXTRAS}]" \
    && rm -rf /src \
    && useradd --uid 1000 --create-home serve

# A number, so that Kubernetes can check runAsNonRoot.
USER 1000
WORKDIR /home/serve
EXPOSE 8080 8081

# tini reaps the workers that outlive TorchServe's frontend.
ENTRYPOINT ["tini", "--", "envelopes", "serve"]
CMD ["--model-store=/mnt/models", "--host=0.0.0.0", "--http-port=8080", "--grpc-port=8081"]
