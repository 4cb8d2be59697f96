FROM python:3.11-slim
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
COPY . /src
WORKDIR /src
RUN pip install --no-cache-dir -c constraints.txt .

COPY examples/hello /agents
# nobody, by its number, since Kubernetes' runAsNonRoot cannot check a name.
USER 65534:65534
WORKDIR /data
ENV RUNTREE_AGENTS=/agents RUNTREE_LISTEN=0.0.0.0:50051 RUNTREE_HTTP=0.0.0.0:8080
EXPOSE 50051 8080
CMD ["runtree", "serve"]
