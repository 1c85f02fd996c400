#!/bin/bash
# Makes the root $2 from the recipe in the folder $1. The other arguments are apt's sources; without
# any, Debian's own archive is used. It runs in namespaces of its own.
set -euo pipefail
export RECIPE=$1
root=$2
shift 2

options=(
    --verbose "--mode=$MODE" --format=directory --variant=apt --dpkgopt=force-unsafe-io
    # Not every distribution has Debian 13's keys.
    "--keyring=$RECIPE/debian.asc" --skip=check/signed-by
    # With the package lists kept, `apt-get install` works before any `apt-get update`.
    --skip=cleanup/apt/lists
    "--include=$(grep '^[^#]' "$RECIPE/packages" | paste -sd,)"
)
# An mmdebstrap that is older than Debian 13 does not know where its security updates are.
# shellcheck disable=SC2016 # mmdebstrap passes the root to a hook as $1.
(($#)) || options+=(--customize-hook='chroot "$1" sh -ec "rm /etc/apt/sources.list
    cp /usr/share/doc/apt/examples/debian.sources /etc/apt/sources.list.d; apt-get update; apt-get --yes upgrade"')
# shellcheck disable=SC2016
options+=(--customize-hook='cp -r "$RECIPE" "$1/tmp/recipe"
    cp "${NODE_EXTRA_CA_CERTS:-/etc/ssl/certs/ca-certificates.crt}" "$1/tmp/recipe/host-ca.crt"
    chroot "$1" bash /tmp/recipe/customize.sh')
mmdebstrap "${options[@]}" trixie "$root" "$@"
