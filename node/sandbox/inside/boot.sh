#!/bin/sh
# Runs as the sandbox's root at each start. The node never writes to the sandbox's files from
# outside, because the agent controls them and could replace any of them with a symlink.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin
name=$1

# The agent may have removed a program, so the most important steps come first: those for sessions.
mkdir -p /run/sshd
ssh-keygen -q -t ed25519 -N '' -f /run/sshd-host-key &
host_key=$!
# The empty password is safe: the node starts sshd on a stream, and sshd listens on no port.
grep -q '^dev::' /etc/shadow || usermod --password '' dev 2>/dev/null ||
    useradd --create-home --shell /bin/bash --password '' dev
install -d -o dev -m 700 /run/umbra-sessions
cmp -s /run/umbra/sudoers /etc/sudoers.d/umbra || install -m 440 /run/umbra/sudoers /etc/sudoers.d/umbra

/run/umbra/trust.sh &
trust=$!
docker=
if command -v dockerd >/dev/null && command -v systemd-socket-activate >/dev/null; then
    /run/umbra/docker.sh listen &
    docker=$!
fi

rm -f /etc/resolv.conf
echo 'nameserver 198.18.0.1' >/etc/resolv.conf
echo "$name" >/etc/hostname
grep -qs localhost /etc/hosts || printf '127.0.0.1 localhost\n::1 localhost\n' >>/etc/hosts
grep -qxF "127.0.1.1 $name" /etc/hosts || echo "127.0.1.1 $name" >>/etc/hosts
grep -qs /run/umbra/gitconfig /etc/gitconfig || printf '[include]\n\tpath = /run/umbra/gitconfig\n' >>/etc/gitconfig
[ -e /usr/local/bin/umbra ] || ln -sf /run/umbra/umbra.sh /usr/local/bin/umbra || true
# `sudo -i` and `su -` clear the environment, and then read this.
ln -sf /run/umbra/profile.sh /etc/profile.d/umbra.sh || true
# This lets `pip install` and `npm install -g` work without sudo. dev gains nothing by it, since it has sudo.
if [ "$(stat -c %u /usr/local/bin)" = 0 ]; then
    find /usr/local -maxdepth 3 -type d ! -path '*/node_modules/*' -exec chown dev {} + || true
fi
# cargo has no variable for a mirror, but reads /.cargo when it runs in any folder.
[ -e /.cargo ] || { mkdir /.cargo && ln -s /run/umbra/cargo.toml /.cargo/config.toml; } || true

ip -batch - <<COMMANDS
link set lo up
address replace 198.18.0.1/32 dev lo
route replace local 198.18.0.0/15 dev lo src 198.18.0.1
COMMANDS
nft -f - <<RULES
table ip umbra {
    set literals { type ipv4_addr; }
    chain forwarder {
        ip daddr 198.18.0.2-198.19.255.255 meta l4proto tcp dnat to 198.18.0.1:15001
        ip daddr @literals meta l4proto tcp dnat to 198.18.0.1:15001
    }
    chain output { type nat hook output priority -110; jump forwarder; }
    chain prerouting { type nat hook prerouting priority -110; jump forwarder; }
}
RULES

wait $host_key
wait $trust
[ -n "$docker" ] || exit 0
wait "$docker"
# Containers with a restart policy come back when the daemon starts, which any request causes.
if grep -qsE '"RestartPolicy":\{"Name":"(always|unless-stopped|on-failure)"' /var/lib/docker/containers/*/hostconfig.json; then
    setsid docker version </dev/null >/dev/null 2>&1 &
fi
