#!/bin/sh
# The init of the initrd: mounts the root through dm-verity, with the hash from the measured command
# line. If this script exits for any reason, the kernel panics.
set -eu
export PATH=/usr/sbin:/usr/bin

mount -t devtmpfs dev /dev
exec </dev/null
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*.ko; do insmod "$module"; done

for _ in $(seq 100); do
    found=$(grep -ls '^PARTNAME=umbra-root$' /sys/block/*/*/uevent | head -n 1)
    [ -n "$found" ] && break
    sleep 0.1
done
disk=$(echo "${found:?no disk has a root}" | cut -d / -f 4)
device=/dev/$(echo "$found" | cut -d / -f 5)
blocks=${umbra_blocks:?}
dmsetup create root --readonly --noudevsync --table \
    "0 $((blocks * 8)) verity 1 $device $device 4096 4096 $blocks $blocks sha256 ${umbra_root:?} - 1 panic_on_corruption"
mount -t erofs -o ro /dev/dm-0 /root

umount /proc /sys
mount --move /dev /root/dev
exec switch_root /root /init "$disk"
