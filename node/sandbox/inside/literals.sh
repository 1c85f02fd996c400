#!/bin/sh
# Sends TCP for the IPv4 addresses given as arguments, and for no others, to the forwarder.
set -eu
PATH=/usr/sbin:/usr/bin:/sbin:/bin

nft flush set ip umbra literals
ip route flush table local protocol static
for address; do
    ip route replace local "$address" dev lo src 198.18.0.1 protocol static
    nft add element ip umbra literals "{ $address }"
done
