# CPU and CUDA images differ only in the build of torch, whose wheels bring their own CUDA libraries.
# docs/deployment.md has the commands.
# The defaults of PYTHON and TORCH are those of .python-version and constraints.txt; a test compares them.
ARG PYTHON=3.14

FROM python:${PYTHON}-slim-trixie AS build
ARG TORCH=torch==2.16.0
# An index of torch's CPU builds, or of those for one CUDA release. Empty: pip's own, which has a CUDA build.
ARG TORCH_INDEX_URL=""
ENV PIP_NO_CACHE_DIR=1 \
    PIP_ONLY_BINARY=:all: \
    PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/owlbench \
    && /opt/owlbench/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"
WORKDIR /src
COPY . .
# For example "[heic]".
ARG EXTRAS=""
RUN sed --in-place '/^torch==/d' constraints.txt \
    && /opt/owlbench/bin/pip install --constraint constraints.txt ".${EXTRAS}"

FROM python:${PYTHON}-slim-trixie
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /cache owlbench \
    && install -d -o owlbench -g owlbench /cache
COPY --from=build /opt/owlbench /opt/owlbench
# With this host, the server refuses to start without a token, client certificates or --insecure.
ENV PATH=/opt/owlbench/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    OWLBENCH_CACHE=/cache/owlbench \
    OWLBENCH_HOST=0.0.0.0 \
    OWLBENCH_HEALTH_PORT=50052
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 50051
# The first start downloads and converts the model.
HEALTHCHECK --interval=15s --timeout=10s --start-period=10m \
    CMD ["python", "-m", "owlbench_server.rpc.probe"]
ENTRYPOINT ["owlbench"]
CMD ["serve"]
