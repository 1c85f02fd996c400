#!/bin/bash
# Runs in a sandbox. Pulls an image with a shell and curl, and fetches from within it.
site=https://api.example.test
curl -fsS -X PUT --data-binary $'hello\n' $site/hello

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
