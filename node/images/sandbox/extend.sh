#!/bin/sh
# Makes the root $2 from the root $1 and the packages that follow. It runs in namespaces of its own.
set -eu
base=$1 root=$2
shift 2

cp -a --reflink=auto "$base" "$root"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
cp /etc/resolv.conf "$root/etc/resolv.conf"
cp /etc/ssl/certs/ca-certificates.crt "$root/tmp/host-ca.crt"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"

apt() {
    DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get -o Acquire::https::CaInfo=/tmp/host-ca.crt "$@"
}
apt update
apt install --yes --no-install-recommends -- "$@"
apt clean
rm "$root/etc/resolv.conf" "$root/tmp/host-ca.crt" "$root/usr/sbin/policy-rc.d"
