#!/bin/sh
# Makes the root $2 from the OCI image $1. Nothing in the image is run: it is not the machine's own.
set -eu
image=$1 root=$2
work=$root.work
trap 'rm -rf "$work"' EXIT
rm -rf "$work"
mkdir "$work"

echo 'I: fetching the image...'
skopeo --insecure-policy copy --remove-signatures -- "$image" "oci:$work/layout:image"
echo 'I: unpacking it...'
umoci raw unpack --image "$work/layout:image" "$root"
