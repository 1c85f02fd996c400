#!/bin/sh
# Stands between Docker and runc, and makes each container trust the CVM's CA. It also keeps to
# what a user namespace allows: no higher limits or lower OOM score than the sandbox's, and no dropping of nodev.
#
# A container that a guest asks for gets their mark, so that it ends with their share. See guests.rs.
#
# The CA goes under /dev, which is in no image layer. Mounting it over the container's own store
# would break `update-ca-certificates`, and adding it there would ship it with every image.
set -eu
PATH=${PATH#*/run/umbra/docker:}

# What a mark and its complement add up to.
sum=$((1 << 50))

hard_limit() { awk -v name="Max $2" 'index($0, name) == 1 { print $5 }' "/proc/$1/limits" || true; }

# The mark of the guest who is asking the daemon for something: that of its newest client.
# It is empty for the owner, and 0, which is nobody's, if the client has tampered with its own.
asker() {
    [ -s /run/umbra/guests ] || return 0
    clients=$(ss -Hxp | awk '$5 == "/run/docker.sock" { served[$6] } { peer[$8] = $0 } END { for (it in served) print peer[it] }' |
        grep -o 'pid=[0-9]*' | cut -c5- | paste -sd,)
    # Not every kernel tells a socket's peer.
    [ -n "$clients" ] || clients=$(pgrep -d, '^docker($|-[bc])') || return 0
    newest=$(ps -o pid= --sort=start_time -p "$clients" | tail -n1 | tr -d ' ')
    locks=$(hard_limit "$newest" 'file locks')
    resident=$(hard_limit "$newest" 'resident set')
    # It may have ended since.
    [ -n "$locks" ] && [ -n "$resident" ] || return 0
    [ "$locks" != "$(hard_limit 1 'file locks')" ] || return 0
    if grep -qxF "$locks" /run/umbra/guests && [ "$resident" = $((sum - locks)) ]; then
        echo "$locks"
    else
        echo 0
    fi
}

# A container is its creator's for good, or its restart policy would bring a former guest's back.
mark_container() {
    note=/var/lib/docker/containers/${1##*/}/umbra-guest
    [ -d "${note%/*}" ] || return 0
    if [ ! -e "$note" ]; then
        # One that has run without a note is from version 1, and counts as the owner's.
        if jq -e .HasBeenStartedBefore "${note%/*}/config.v2.json" >/dev/null 2>&1; then mark=; fi
        printf %s "$mark" >"$note"
    fi
    mark=$(cat "$note")
    [ -n "$mark" ] || return 0
    grep -qxF "$mark" /run/umbra/guests && return
    echo 'whoever created this container may no longer enter the sandbox; create it again' >&2
    exit 1
}

edit() {
    # shellcheck disable=SC2016 # These are jq's variables.
    jq --arg ca /dev/umbra/ca.crt --arg mark "$mark" --argjson sum "$sum" --argjson score "$(cat /proc/self/oom_score_adj)" --arg limits "$(prlimit --raw --noheadings --output RESOURCE,HARD)" '
        ($limits | [scan("(.+) ([0-9]+)") | {key: "RLIMIT_\(.[0])", value: (.[1] | tonumber)}] | from_entries) as $most
        | def bounded: .rlimits = (.rlimits // [] | map($most[.type] as $most | (.hard, .soft) |= ([., $most // .] | min)));
        def marked: if $mark == "" then . else .rlimits |= map(select(.type != "RLIMIT_LOCKS" and .type != "RLIMIT_RSS"))
            + [$mark | tonumber | {type: "RLIMIT_LOCKS", hard: ., soft: .}, ($sum - . | {type: "RLIMIT_RSS", hard: ., soft: .})] end;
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

# A sandbox that has no cgroups can give out none, and so no limits.
without='.'
if [ -z "$(find /sys/fs/cgroup/ -maxdepth 1 -type d -writable ! -fstype tmpfs -print -quit)" ]; then
    without='del(.linux.resources, .linux.cgroupsPath)'
    set -- --rootless=true "$@"
fi

previous=
for word; do
    case $previous in
    --process)
        mark=$(asker)
        edit "$word" 'trusting | bounded | marked'
        ;;
    --bundle)
        mark=$(asker)
        mark_container "$word"
        # shellcheck disable=SC2016
        edit "$word/config.json" "$without"' | .process |= (trusting | bounded | marked)
            | .process.oomScoreAdj |= ([., $score] | max)
            | (.mounts[] | select(.source == "/usr/bin/docker-init") | .options) += ["nodev"]
            | .mounts += [{destination: "/dev/umbra", type: "bind", source: "/run/umbra-trust", options: ["bind", "ro"]}]'
        ;;
    esac
    previous=$word
done
exec runc "$@"
