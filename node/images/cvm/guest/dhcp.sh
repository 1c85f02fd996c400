#!/bin/sh
# udhcpc runs this script for each DHCP lease.
set -eu
[ "$1" = bound ] || [ "$1" = renew ] || exit 0

if [ "$1" = bound ]; then
    ip -4 address flush dev "${interface:?}"
    ip address add "${ip:?}/${mask:?}" dev "$interface"
    [ -z "${mtu:-}" ] || ip link set "$interface" mtu "$mtu"
    # A cloud may assign a /32 address, so add a route to the router first.
    router=${router:?} && router=${router%% *}
    ip route replace "$router" dev "$interface"
    ip route replace default via "$router"
fi
for server in ${dns:-}; do echo "nameserver $server"; done >/run/resolv.conf
