#!/bin/sh
# Runs inside the new root, once its packages are installed.
set -eu

# The empty password is for the sshd that the node starts, which listens nowhere.
useradd --create-home --uid 1000 --shell /bin/bash --password '' dev
cat >/etc/sudoers.d/umbra <<'RULES'
dev ALL=(ALL:ALL) NOPASSWD: ALL
Defaults env_keep += "SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE PIP_CERT"
RULES
chmod 440 /etc/sudoers.d/umbra

# Nothing of the machine that built the image stays in it.
rm -f /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
