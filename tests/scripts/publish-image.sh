#!/bin/bash
# Runs in a sandbox. Publishes the folder `root` as the image `base`.
site=https://api.example.test
put() { curl -fsS -X PUT -H "content-type: $2" --data-binary "@$3" "$site$1"; }
digest() { echo "sha256:$(sha256sum <"$1" | cut -c-64)"; }
blob() {
    put "/v2/base/blobs/$(digest "$1")" application/octet-stream "$1"
    echo "{\"mediaType\": \"application/vnd.docker.$2\", \"digest\": \"$(digest "$1")\", \"size\": $(stat -c %s "$1")}"
}

tar cf layer -C root --owner 0 --group 0 .
gzip -k1 layer
jq -n --arg architecture "$(dpkg --print-architecture)" --arg layer "$(digest layer)" \
    '{os: "linux", architecture: $architecture, config: {Env: ["PATH=/usr/bin:/bin"]}, rootfs: {type: "layers", diff_ids: [$layer]}}' >config
kind=application/vnd.docker.distribution.manifest.v2+json
echo "{\"schemaVersion\": 2, \"mediaType\": \"$kind\", \"config\": $(blob config container.image.v1+json),
    \"layers\": [$(blob layer.gz image.rootfs.diff.tar.gzip)]}" >manifest
put /v2/base/manifests/latest $kind manifest
put "/v2/base/manifests/$(digest manifest)" $kind manifest
put /v2/ text/plain config
