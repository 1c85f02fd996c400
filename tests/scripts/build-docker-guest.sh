#!/bin/sh
# Usage: build-docker-guest.sh UMBRA DOCKERFILE
# Builds dstack's container, and the disks of a guest that runs it as dstack does: privileged, under Docker,
# on cgroup v2. The guest takes its ticket from QEMU.
set -eu
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)
debian() { mmdebstrap --quiet --variant=apt "$@" "deb $mirror trixie main"; }
buildah() { command buildah --root "$PWD/containers" --storage-driver vfs "$@"; }

debian trixie base.tar
base=$(buildah from scratch)
buildah add --quiet "$base" base.tar
buildah commit --quiet --rm "$base" base
mkdir context && cp "$1" context/umbra
buildah build --isolation chroot --build-arg BASE=localhost/base --file "$2" --tag umbra context

# The guest has no way out, so the container builds its sandbox's image here, with this machine's network.
mkdir cache
# shellcheck disable=SC2016
unshare --mount sh -ec 'mount --bind "$0" "$0"
    for path in /dev /proc /sys /etc/hosts /etc/resolv.conf /etc/ssl/certs/ca-certificates.crt; do
        [ -e "$0$path" ] || touch "$0$path"
        mount --rbind $path "$0$path"
    done
    mount --bind cache "$0/mnt"
    chroot "$0" env UMBRA_CACHE=/mnt umbra image build sandbox' "$(buildah mount "$(buildah from umbra)")"

debian --include=docker.io,docker-cli,iproute2,kmod,linux-image-cloud-amd64 trixie root
buildah push --quiet umbra docker-archive:root/umbra.tar:umbra:latest
cat >root/init <<END
#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin
mount -t cgroup2 cgroup /sys/fs/cgroup
modprobe -a loop qemu_fw_cfg virtio_net
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
cp /sys/firmware/qemu_fw_cfg/by_name/opt/ticket/raw /ticket
mount /dev/vdb /mnt
dockerd >/docker.log 2>&1 &
until docker info >/dev/null 2>&1; do sleep 1; done
docker load --input /umbra.tar
docker run --privileged --publish 4001:4001 --volume /ticket:/etc/umbra/ticket:ro --volume state:/var/lib/umbra \\
    --volume /mnt:/var/lib/umbra/cache umbra
END
chmod +x root/init
cp root/boot/vmlinuz-* kernel
cp root/boot/initrd.img-* initrd
mke2fs -q -t ext4 -d root root.raw 8G
mke2fs -q -t ext4 -d cache cache.raw 5G
rm -rf base.tar cache containers context root
