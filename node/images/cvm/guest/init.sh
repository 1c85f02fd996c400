#!/bin/sh
# The init of the verified root: sets up the network, reads the ticket, unlocks the disk, and runs
# the node. Nothing reads input from the console, and only Umbra's own errors are written to it.
set -eu
export PATH=/usr/sbin:/usr/bin DM_DISABLE_UDEV=1 UMBRA_HOME=/state/umbra UMBRA_CACHE=/run/cache
boot_disk=$1

power_off() {
    set +e
    kill -KILL -1
    sync
    mount -o remount,ro /state 2>/dev/null
    poweroff -f
}
trap power_off EXIT

mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 -o nsdelegate cgroup /sys/fs/cgroup
for folder in /run /tmp /var/lib/umbra; do mount -t tmpfs -o mode=755,nodev,nosuid tmpfs $folder; done
/usr/sbin/modprobe -a button evdev virtio_net gve qemu_fw_cfg dm-integrity dm-crypt aegis128 loop overlay
# These modules load only on hardware that supports them.
/usr/sbin/modprobe -qa aegis128-aesni tdx_guest || true
mount -t configfs configfs /sys/kernel/config 2>/dev/null || true
acpid -c /etc/acpi -l /dev/null -p /run/acpid.pid

ip link set lo up
ip link set eth0 up
udhcpc -i eth0 -s /etc/dhcp.sh -O mtu -t 30 -T 2 -n >/dev/null 2>&1 ||
    { echo 'error: the network has given no address' && false; }

# The host supplies the ticket and the address. It gains nothing by lying: the ids are measured.
umask 077
settings=/sys/firmware/qemu_fw_cfg/by_name/opt/umbra
if [ -d $settings ]; then
    cat $settings/ticket/raw >/run/ticket
    address=$(cat $settings/address/raw)
elif grep -qs 'Google Compute Engine' /sys/class/dmi/id/product_name; then
    metadata() { wget -qO- --header 'Metadata-Flavor: Google' "http://metadata.google.internal/computeMetadata/v1/instance/$1"; }
    metadata attributes/umbra-ticket >/run/ticket
    ip=$(metadata network-interfaces/0/access-configs/0/external-ip 2>/dev/null) || true
    address=/ip4/${ip:-$(metadata network-interfaces/0/ip)}/tcp/4001
else
    echo 'error: the machine was given no ticket' && false
fi
umask 022

for disk in /sys/block/vd* /sys/block/nvme*; do
    [ ! -e "$disk" ] || [ "${disk##*/}" = "$boot_disk" ] || state_disk=/dev/${disk##*/}
done
[ ! -e /sandbox.erofs ] || mount -t erofs -o ro,loop /sandbox.erofs /sandbox

# Runs a command, and passes it the SIGTERM that power-button.sh sends.
pressed=
serve() {
    "$@" &
    trap 'pressed=yes; kill $! && wait $!' TERM
    wait $!
}
serve umbra node unlock --ticket-file /run/ticket --listen 0.0.0.0:4001 --disk "${state_disk:-/dev/no-second-disk}" \
    --mount /state --key-file /run/disk.key

# Drop runc's state: no container survives a boot, and runc would run any hooks that it found there.
rm -rf $UMBRA_HOME/node/sandbox/runc
for pause in 1 2 4 8 16 32 0; do
    [ -z "$pressed" ] || break
    UMBRA_LOG=off serve umbra node run --ticket-file /run/ticket --listen /ip4/0.0.0.0/tcp/4001 --announce "$address" \
        --disk-key-file /run/disk.key --sandbox-image /sandbox && break
    sleep $pause
done
