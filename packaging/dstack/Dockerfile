# The container that dstack runs. `scripts/test-guests` builds it, and runs it under Docker.
#   docker build -f packaging/dstack/Dockerfile target/release
# The base image's C library must be at least as new as the one that umbra was built with.
ARG BASE=debian:trixie-slim
FROM ${BASE}

# A gateway needs only the certificates. The other packages build and run a dev CVM's sandbox.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates e2fsprogs iproute2 mmdebstrap mount nftables runc \
    && rm -rf /var/lib/apt/lists/*
COPY umbra /usr/local/bin/umbra
ENV UMBRA_HOME=/var/lib/umbra/home UMBRA_CACHE=/var/lib/umbra/cache

# dstack-vmm gives the ticket and the address in a file, and Phala Cloud in the environment. Neither is
# trusted, so the address is quoted to keep it a single argument.
CMD if [ -n "${UMBRA_TICKET:-}" ]; then \
        printf '%s\n' "$UMBRA_TICKET" >/run/ticket; \
        exec env -u UMBRA_TICKET umbra node run --ticket-file /run/ticket --listen /ip4/0.0.0.0/tcp/4001/ws \
            --announce="$UMBRA_ADDRESS"; \
    fi; \
    exec umbra node run --ticket-file /etc/umbra/ticket --listen /ip4/0.0.0.0/tcp/4001 \
        --announce="$(sed -n 's/^# announce //p' /etc/umbra/ticket)"
