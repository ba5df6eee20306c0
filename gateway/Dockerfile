# The gateway, for `kt install --image`. Build it from the root of the repository:
#
#     docker build -f gateway/Dockerfile -t aiokt-gateway .
#
# Service pods get their runtime from this installation. They start fastest on the same version of Python.
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY aiokt aiokt
COPY gateway/aiokt_gateway gateway/aiokt_gateway
COPY pod_server/aiokt_pod pod_server/aiokt_pod
RUN python -m venv /opt/aiokt && /opt/aiokt/bin/pip install --no-cache-dir ".[shared]"

FROM python:${PYTHON}-slim
COPY --from=build /opt/aiokt /opt/aiokt
ENV PATH=/opt/aiokt/bin:$PATH PYTHONUNBUFFERED=1
USER 1000:1000
EXPOSE 8080
ENTRYPOINT ["python", "-m", "aiokt_gateway"]
CMD ["--backend", "kubernetes", "--data", "/data/gateway"]
