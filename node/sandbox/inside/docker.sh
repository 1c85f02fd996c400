#!/bin/sh
# The sandbox's Docker daemon, which starts when its socket is first used.
set -eu
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
socket=/run/docker.sock

case $1 in
listen)
    rm -f "$socket"
    setsid systemd-socket-activate --listen "$socket" "$0" run </dev/null >/var/log/docker.log 2>&1 &
    until [ -S "$socket" ] || ! kill -0 $! 2>/dev/null; do sleep 0.002; done
    # Every user in the sandbox has sudo anyway.
    chmod 666 "$socket"
    ;;
run)
    # Under cgroup v2, a cgroup that enables controllers for its children may hold no process.
    cgroup=/sys/fs/cgroup
    if [ -w "$cgroup/cgroup.subtree_control" ]; then
        mkdir -p "$cgroup/init"
        for _ in 1 2 3 4 5; do
            xargs -rn1 <"$cgroup/cgroup.procs" >"$cgroup/init/cgroup.procs" || true
            sed 's/[^ ]*/+&/g' "$cgroup/cgroup.controllers" >"$cgroup/cgroup.subtree_control" && break
        done
    fi
    mkdir -p /run/umbra-trust
    cp /etc/ssl/certs/ca-certificates.crt /run/umbra-trust/ca.crt
    [ ! -e /etc/ssl/umbra.p12 ] || cp /etc/ssl/umbra.p12 /run/umbra-trust/java.p12
    echo 'Acquire::https::CaInfo "/dev/umbra/ca.crt";' >/run/umbra-trust/apt.conf
    echo 'ca_certificate = /dev/umbra/ca.crt' >/run/umbra-trust/wgetrc
    # When the daemon ends, the next use of the socket starts another.
    (tail --pid=$$ -s 0.2 -f /dev/null && exec "$0" listen) 3>&- &
    # Docker starts containers and build steps with the first runc on the path, which is runc.sh.
    PATH=/run/umbra/docker:$PATH exec dockerd --host fd://
    ;;
esac
