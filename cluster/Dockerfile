# One image for the head, the workers and MLflow. From the repository's root:
#   docker build --file cluster/Dockerfile --tag REGISTRY/wsod:0.6.0 .
FROM python:3.14-trixie

# Ray's cluster launcher copies files with rsync, and connects to the workers with ssh.
RUN apt-get update && apt-get install --yes --no-install-recommends rsync openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml requirements.lock README.md /src/
COPY wsod /src/wsod
COPY datasets /src/datasets
COPY jobs /src/jobs
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --constraints /src/requirements.lock \
        "/src[s3]" boto3 \
    && rm -rf /src

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
