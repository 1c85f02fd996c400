# The container that dstack runs. This has never been built or run.
#   docker build -f packaging/dstack/Dockerfile target/release
# The base image's C library must be at least as new as the one that umbra was built with.
ARG BASE=debian:trixie-slim
FROM ${BASE}

# A gateway needs only the certificates. The other packages build and run a dev CVM's sandbox.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates e2fsprogs iproute2 mmdebstrap nftables runc \
    && rm -rf /var/lib/apt/lists/*
COPY umbra /usr/local/bin/umbra
ENV UMBRA_HOME=/var/lib/umbra/home UMBRA_CACHE=/var/lib/umbra/cache

# The untrusted host writes the ticket file, so the address is quoted to keep it a single argument.
CMD exec umbra node run --ticket-file /etc/umbra/ticket --listen /ip4/0.0.0.0/tcp/4001 \
    --announce="$(sed -n 's/^# announce //p' /etc/umbra/ticket)"
