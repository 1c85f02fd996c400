#!/bin/bash
# Among the tools: makes sandbox.erofs from the packages in ./repository and the other pins in ./lock.
set -euo pipefail
export PYTHONHASHSEED=0

for deb in repository/*.deb; do
    dpkg-deb --field "$deb"
    printf 'Filename: %s\nSize: %s\nSHA256: %s\n\n' "${deb#*/}" "$(stat -c %s "$deb")" "$(basename "$deb" .deb)"
done >repository/Packages
packages=$(sed -n 's/^Package: //p' repository/Packages | sort | paste -sd,)
mmdebstrap --verbose --mode=root --format=directory --variant=essential --dpkgopt=force-unsafe-io \
    --include="$packages" '' sandbox 'deb [trusted=yes] copy:///work/repository ./'

cp -r recipe sandbox/tmp
cp host-ca.crt sandbox/tmp/recipe
cp /etc/resolv.conf /etc/hosts sandbox/etc
mount -t proc proc sandbox/proc
mount --bind /dev sandbox/dev
chroot sandbox bash /tmp/recipe/customize.sh
umount sandbox/proc sandbox/dev

cp sandbox/usr/share/doc/apt/examples/debian.sources sandbox/etc/apt/sources.list.d
rm -rf sandbox/etc/{hosts,apt/sources.list} sandbox/{tmp,run}/*
echo 'I: packing the sandbox...'
mkfs.erofs --quiet -zlz4hc,4 -C65536 -T"$SOURCE_DATE_EPOCH" --all-time -Uclear sandbox.erofs sandbox
