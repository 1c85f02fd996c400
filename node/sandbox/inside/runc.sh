#!/bin/sh
# Stands between Docker and runc, and makes each container trust the CVM's CA.
#
# The CA goes under /dev, which is in no image layer. Mounting it over the container's own store
# would break `update-ca-certificates`, and adding it there would ship it with every image.
set -eu
PATH=${PATH#*/run/umbra/docker:}

edit() {
    # shellcheck disable=SC2016 # These are jq's variables.
    jq --arg ca /dev/umbra/ca.crt '
        def trusting: .env = (.env // [] | map(capture("(?<key>[^=]*)=(?<value>.*)"; "p")) | from_entries
            + ([("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT",
                 "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE") | {key: ., value: $ca}] | from_entries)
            + {APT_CONFIG: "/dev/umbra/apt.conf", WGETRC: "/dev/umbra/wgetrc"}
            | to_entries | map("\(.key)=\(.value)"));
        '"$2" "$1" >"$1.umbra"
    mv "$1.umbra" "$1"
}

previous=
for word; do
    case $previous in
    --process) edit "$word" trusting ;;
    --bundle)
        edit "$word/config.json" '.process |= trusting
            | .mounts += [{destination: "/dev/umbra", type: "bind", source: "/run/umbra-trust", options: ["bind", "ro"]}]'
        ;;
    esac
    previous=$word
done
exec runc "$@"
