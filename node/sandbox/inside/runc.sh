#!/bin/sh
# Stands between Docker and runc, and makes each container trust the CVM's CA. It also keeps to
# what a user namespace allows: no higher limits or lower OOM score than the sandbox's, and no dropping of nodev.
#
# The CA goes under /dev, which is in no image layer. Mounting it over the container's own store
# would break `update-ca-certificates`, and adding it there would ship it with every image.
set -eu
PATH=${PATH#*/run/umbra/docker:}

edit() {
    # shellcheck disable=SC2016 # These are jq's variables.
    jq --arg ca /dev/umbra/ca.crt --argjson score "$(cat /proc/self/oom_score_adj)" --arg limits "$(prlimit --raw --noheadings --output RESOURCE,HARD)" '
        ($limits | [scan("(.+) ([0-9]+)") | {key: "RLIMIT_\(.[0])", value: (.[1] | tonumber)}] | from_entries) as $most
        | def bounded: .rlimits = (.rlimits // [] | map($most[.type] as $most | (.hard, .soft) |= ([., $most // .] | min)));
        def trusting: .env = (.env // [] | map(capture("(?<key>[^=]*)=(?<value>.*)"; "p")) | from_entries
            + ([("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "PIP_CERT",
                 "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE") | {key: ., value: $ca}] | from_entries)
            + {APT_CONFIG: "/dev/umbra/apt.conf", WGETRC: "/dev/umbra/wgetrc"}
            | to_entries | map("\(.key)=\(.value)"));
        '"$2" "$1" >"$1.umbra"
    # jq has rounded the number that means "unlimited".
    sed -i -E 's/("(hard|soft)": )18446744073709552000/\118446744073709551615/' "$1.umbra"
    mv "$1.umbra" "$1"
}

# Without root on the machine there are no cgroups to give out, and so no limits.
without='.'
if [ -z "$(find /sys/fs/cgroup/ -maxdepth 1 -type d -writable ! -fstype tmpfs -print -quit)" ]; then
    without='del(.linux.resources, .linux.cgroupsPath)'
    set -- --rootless=true "$@"
fi

previous=
for word; do
    case $previous in
    --process) edit "$word" 'trusting | bounded' ;;
    --bundle)
        # shellcheck disable=SC2016
        edit "$word/config.json" "$without"' | .process |= (trusting | bounded)
            | .process.oomScoreAdj |= ([., $score] | max)
            | (.mounts[] | select(.source == "/usr/bin/docker-init") | .options) += ["nodev"]
            | .mounts += [{destination: "/dev/umbra", type: "bind", source: "/run/umbra-trust", options: ["bind", "ro"]}]'
        ;;
    esac
    previous=$word
done
exec runc "$@"
