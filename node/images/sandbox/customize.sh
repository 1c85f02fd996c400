#!/bin/sh
# Runs inside the new root, once its packages are installed.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash --password '' dev

# The agents' install scripts would run as root on this machine, and only link a program into place.
NODE_EXTRA_CA_CERTS=/tmp/host-ca.crt npm install --global --ignore-scripts --cache /tmp/npm --no-audit \
    @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3
for claude in /usr/local/lib/node_modules/@anthropic-ai/claude-code/node_modules/@anthropic-ai/*/claude; do
    case $claude in *-musl/*) rm -r "${claude%/*}" ;; *) ln -sf "$(realpath -e "$claude")" /usr/local/bin/claude ;; esac
done

# Where Compose is only the program docker-compose, this makes `docker compose` work too.
plugin=/usr/libexec/docker/cli-plugins/docker-compose
[ -e "$plugin" ] || install -D /dev/stdin "$plugin" <<'PLUGIN'
#!/bin/sh
[ "$1" != docker-cli-plugin-metadata ] || exec echo '{"SchemaVersion": "0.1.0", "Vendor": "Umbra"}'
shift
exec docker-compose "$@"
PLUGIN

# Nothing of the machine that built the image stays in it.
rm -rf /tmp/npm /tmp/host-ca.crt /tmp/node-compile-cache /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
: >/etc/machine-id
