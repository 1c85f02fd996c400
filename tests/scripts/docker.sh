#!/bin/bash
# Runs in a sandbox. Publishes an image with a shell and curl, pulls it, and fetches from within it.
site=https://api.example.test
put() { curl -fsS -X PUT -H "content-type: $2" --data-binary "@$3" "$site$1"; }
digest() { echo "sha256:$(sha256sum <"$1" | cut -c-64)"; }
blob() {
    put "/v2/base/blobs/$(digest "$1")" application/octet-stream "$1"
    echo "{\"mediaType\": \"application/vnd.docker.$2\", \"digest\": \"$(digest "$1")\", \"size\": $(stat -c %s "$1")}"
}

for file in /bin/sh /usr/bin/curl /bin/sleep $(ldd /usr/bin/curl | grep -o '/[^ ]*'); do install -D "$file" "root$file"; done
tar cf layer -C root --owner 0 --group 0 .
gzip -k1 layer
architecture=$(dpkg --print-architecture)
echo "{\"os\": \"linux\", \"architecture\": \"$architecture\", \"config\": {}, \"rootfs\": {\"type\": \"layers\", \"diff_ids\": [\"$(digest layer)\"]}}" >config
kind=application/vnd.docker.distribution.manifest.v2+json
echo "{\"schemaVersion\": 2, \"mediaType\": \"$kind\", \"config\": $(blob config container.image.v1+json),
    \"layers\": [$(blob layer.gz image.rootfs.diff.tar.gzip)]}" >manifest
put /v2/base/manifests/latest $kind manifest
put "/v2/base/manifests/$(digest manifest)" $kind manifest
echo hello >hello
put /v2/ text/plain hello
put /hello text/plain hello

image=api.example.test/base
fetch() { echo "for url in $site/hello https://other.example.test/; do printf '$1: '; curl -sS \$url; done"; }
{
    docker run --rm --memory 200m --init --ulimit memlock=-1 --ulimit stack=-1 $image sh -c "$(fetch run)"
    docker run --detach --name waiting $image sleep 600
    docker exec waiting sh -c "$(fetch exec)"

    mkdir context
    printf 'FROM %s\nRUN %s\n' $image "$(fetch build)" >context/Dockerfile
    DOCKER_BUILDKIT=0 docker build --tag built context
    printf 'FROM %s\nRUN (%s) >/said\n' $image "$(fetch buildkit)" >context/Dockerfile
    DOCKER_BUILDKIT=1 docker build --quiet --tag kit context
    docker cp "$(docker create kit none):/said" - | tar xO
    ! { docker save built kit | grep -aq /dev/umbra; } && echo 'no trace in the image'

    jq -n --arg script "$(fetch compose | sed 's/\$/$$/')" \
        "{version: \"3\", services: {one: {image: \"$image\", command: [\"sh\", \"-c\", \$script]}}}" >docker-compose.yml
    docker compose run -T --rm one
    jq -n '{services: {two: {build: "context", command: ["sleep", "600"],
        healthcheck: {test: ["CMD", "sleep", "0"], interval: "100ms"}}}}' >docker-compose.yml
    docker compose up -d --wait
    echo "healthy: $(docker ps --quiet --filter health=healthy | wc -l)"
    docker compose down --timeout 0

    docker rm --force waiting
    sudo pkill dockerd
    while pgrep dockerd; do sleep 0.1; done
    timeout 30 sh -c 'until docker ps 2>/dev/null; do sleep 0.1; done' && echo 'the daemon is back'
} </dev/null
