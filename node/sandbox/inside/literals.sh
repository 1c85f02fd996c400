#!/bin/sh
# Routes TCP for the given IPv4 addresses to the forwarder, in place of the previous addresses.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin

nft flush set ip umbra literals
ip route flush table local protocol static
for address; do
    ip route replace local "$address" dev lo src 198.18.0.1 protocol static
    nft add element ip umbra literals "{ $address }"
done
