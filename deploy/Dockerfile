# From the repository's root:  docker build -f deploy/Dockerfile -t torchserve-envelopes .
FROM python:3.11-slim-bookworm

# torchvision works only beside the torch that it was built for, so both come from one index, in one step.
# For NVIDIA GPUs: --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG TORCH="torch torchvision"
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" ${TORCH}

# torch.compile needs g++. For torchrun and C++ archives: --build-arg JAVA=true
ARG JAVA=false
RUN case "${JAVA}" in \
        true) java=openjdk-17-jre-headless ;; \
        false) java= ;; \
        *) echo "JAVA is true or false, not '${JAVA}'" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends tini g++ ${java} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home serve

# TorchServe's vision handlers import captum. The import fails the build if torch and torchvision do not match.
ARG EXTRAS=serve,huggingface,onnx
COPY setup.py pyproject.toml README.md /src/
COPY envelopes /src/envelopes
COPY torchserve_hooks /src/torchserve_hooks
RUN pip install --no-cache-dir "/src[${EXTRAS}]" captum \
    && rm -rf /src \
    && python -c "import ts.torch_handler.image_classifier"

# SageMaker sets SAGEMAKER_BIND_TO_PORT only for an image that has this label.
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true

# A number, so that Kubernetes can check runAsNonRoot.
ARG RUN_AS=1000
USER ${RUN_AS}
WORKDIR /home/serve
EXPOSE 8080 8081

# The arguments are those of `envelopes serve`, or SageMaker's `serve`. tini reaps what a dead worker leaves behind.
ENTRYPOINT ["tini", "--", "python", "-m", "envelopes._cli.container"]
CMD ["--model-store=/mnt/models", "--host=0.0.0.0", "--http-port=8080", "--grpc-port=8081"]
