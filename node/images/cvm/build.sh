#!/bin/bash
# Builds out/dev.raw, out/gateway.raw and out/firmware.fd from ./lock and ./umbra.
#
# This machine only downloads and unpacks. All else is done in a root made of pinned tools.
# DEBS keeps downloads, and SANDBOX the sandbox's image, from one build to the next.
set -euo pipefail
umask 022

debs() { awk -v set=",$1," '$1 == "deb" && index("," $6 ",", set) { print substr($4, 8) }' lock; }

echo 'I: downloading packages...'
mkdir -p "$DEBS"
grep '^deb ' lock | while read -r _ name version digest path _; do
    deb=$DEBS/${digest#sha256:}.deb
    [ -e "$deb" ] && sha256sum --status --check <<<"${digest#sha256:}  $deb" && continue
    /usr/lib/apt/apt-helper -qq -o APT::Sandbox::User=root -o Acquire::Retries=3 \
        download-file "$MIRROR$path" "$PWD/download" "SHA256:${digest#sha256:}" ||
        { echo "$name $version is not at the mirror as pinned; give --mirror a snapshot, or renew the lock" && false; }
    mv download "$deb"
done

echo 'I: unpacking...'
mkdir -p tools/work/{sets,repository,out}
for set in tools kernel firmware initrd gateway dev; do
    [ $set = tools ] && root=tools || root=tools/work/sets/$set
    mkdir -p "$root"
    for digest in $(debs $set); do
        dpkg-deb --fsys-tarfile "$DEBS/$digest.deb" | tar -xp --numeric-owner --keep-directory-symlink -C "$root"
    done
done
cp -r lock umbra guest recipe ./*.sh tools/work
cp tools/usr/share/base-passwd/passwd.master tools/etc/passwd
cp tools/usr/share/base-passwd/group.master tools/etc/group
ln -s mawk tools/usr/bin/awk

inside() {
    # Of this machine's settings only those that name its mirrors and its proxy go in.
    env -i PATH=/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8 TZ=UTC SOURCE_DATE_EPOCH=1767225600 \
        ${npm_config_registry:+"npm_config_registry=$npm_config_registry"} ${PIP_INDEX_URL:+"PIP_INDEX_URL=$PIP_INDEX_URL"} \
        ${CONDA_CHANNEL_ALIAS:+"CONDA_CHANNEL_ALIAS=$CONDA_CHANNEL_ALIAS"} ${https_proxy:+"https_proxy=$https_proxy"} "$(command -v chroot)" tools env -C /work bash "$@"
}
# The tools change the mounts' propagation, for which their root must be one.
mount --bind tools tools
mount --rbind /dev tools/dev
mount --rbind /sys tools/sys
mount -t proc proc tools/proc

if [ ! -e "$SANDBOX" ]; then
    for digest in $(debs sandbox); do cp --reflink=auto "$DEBS/$digest.deb" tools/work/repository; done
    cp -L /etc/resolv.conf /etc/hosts tools/etc
    cp "${NODE_EXTRA_CA_CERTS:-/etc/ssl/certs/ca-certificates.crt}" tools/work/host-ca.crt
    inside sandbox.sh
    mv tools/work/sandbox.erofs "$SANDBOX.draft"
    mv "$SANDBOX.draft" "$SANDBOX"
fi
cp --reflink=auto "$SANDBOX" tools/work/sandbox.erofs
inside disks.sh
mv tools/work/out out
