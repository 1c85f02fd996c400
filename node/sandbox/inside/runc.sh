#!/bin/sh
# Wraps runc for Docker, to make each container trust the CVM's CA. It also removes what a user
# namespace forbids: limits above the sandbox's, an OOM score below it, and clearing nodev.
#
# A guest's container gets the guest's mark, so it is killed when they lose access. See guests.rs.
#
# The CA goes under /dev, which is in no image layer. Mounting it over the container's trust store
# would break `update-ca-certificates`, and adding it to that store would put it in built images.
set -eu
PATH=${PATH#*/run/umbra/docker:}

# The sum of a mark's two limits, as in guests.rs.
sum=$((1 << 50))

hard_limit() { awk -v name="Max $2" 'index($0, name) == 1 { print $5 }' "/proc/$1/limits" || true; }

# Prints the mark of the Docker daemon's newest client, which is assumed to have made this request.
# It prints nothing for the owner, and 0, which is no guest's mark, for a client with a forged mark.
client_mark() {
    [ -s /run/umbra/guests ] || return 0
    clients=$(ss -Hxp | awk '$5 == "/run/docker.sock" { served[$6] } { peer[$8] = $0 } END { for (it in served) print peer[it] }' |
        grep -o 'pid=[0-9]*' | cut -c5- | paste -sd,)
    # Not every kernel reports a Unix socket's peer.
    [ -n "$clients" ] || clients=$(pgrep -d, '^docker($|-[bc])') || return 0
    newest=$(ps -o pid= --sort=start_time -p "$clients" | tail -n1 | tr -d ' ')
    locks=$(hard_limit "$newest" 'file locks')
    resident=$(hard_limit "$newest" 'resident set')
    # The client may have exited in the meantime.
    [ -n "$locks" ] && [ -n "$resident" ] || return 0
    [ "$locks" != "$(hard_limit 1 'file locks')" ] || return 0
    if grep -qxF "$locks" /run/umbra/guests && [ "$resident" = $((sum - locks)) ]; then
        echo "$locks"
    else
        echo 0
    fi
}

# A container keeps its creator's mark, or a restart policy could revive a former guest's container.
mark_container() {
    mark_file=/var/lib/docker/containers/${1##*/}/umbra-guest
    [ -d "${mark_file%/*}" ] || return 0
    if [ ! -e "$mark_file" ]; then
        # A container that has run without this file dates from version 1, and counts as the
        # owner's.
        if jq -e .HasBeenStartedBefore "${mark_file%/*}/config.v2.json" >/dev/null 2>&1; then mark=; fi
        printf %s "$mark" >"$mark_file"
    fi
    mark=$(cat "$mark_file")
    [ -n "$mark" ] || return 0
    grep -qxF "$mark" /run/umbra/guests && return
    echo 'whoever created this container may no longer enter the sandbox; create it again' >&2
    exit 1
}

edit() {
    # shellcheck disable=SC2016 # These are jq's variables.
    jq --arg ca /dev/umbra/ca.crt --rawfile trust /run/umbra/trust-variables --arg mark "$mark" --argjson sum "$sum" --argjson score "$(cat /proc/self/oom_score_adj)" --arg limits "$(prlimit --raw --noheadings --output RESOURCE,HARD)" '
        ($limits | [scan("(.+) ([0-9]+)") | {key: "RLIMIT_\(.[0])", value: (.[1] | tonumber)}] | from_entries) as $most
        | def bounded: .rlimits = (.rlimits // [] | map($most[.type] as $most | (.hard, .soft) |= ([., $most // .] | min)));
        def marked: if $mark == "" then . else .rlimits |= map(select(.type != "RLIMIT_LOCKS" and .type != "RLIMIT_RSS"))
            + [$mark | tonumber | {type: "RLIMIT_LOCKS", hard: ., soft: .}, ($sum - . | {type: "RLIMIT_RSS", hard: ., soft: .})] end;
        def trusting: .env = (.env // [] | map(capture("(?<key>[^=]*)=(?<value>.*)"; "p")) | from_entries
            + ([$trust | scan(".+") | {key: ., value: $ca}] | from_entries)
            + {APT_CONFIG: "/dev/umbra/apt.conf", WGETRC: "/dev/umbra/wgetrc"}
            | .JAVA_TOOL_OPTIONS |= (. // "" | if contains("trustStore=") then . else "-Djavax.net.ssl.trustStore=/dev/umbra/java.p12 \(.)" end)
            | to_entries | map("\(.key)=\(.value)"));
        '"$2" "$1" >"$1.umbra"
    # jq has rounded the number that means "unlimited".
    sed -i -E 's/("(hard|soft)": )18446744073709552000/\118446744073709551615/' "$1.umbra"
    mv "$1.umbra" "$1"
}

# A sandbox without cgroups cannot give its containers cgroups or resource limits.
without='.'
if [ -z "$(find /sys/fs/cgroup/ -maxdepth 1 -type d -writable ! -fstype tmpfs -print -quit)" ]; then
    without='del(.linux.resources, .linux.cgroupsPath)'
    set -- --rootless=true "$@"
fi

previous=
for argument; do
    case $previous in
    --process)
        mark=$(client_mark)
        edit "$argument" 'trusting | bounded | marked'
        ;;
    --bundle)
        mark=$(client_mark)
        mark_container "$argument"
        # shellcheck disable=SC2016
        edit "$argument/config.json" "$without"' | .process |= (trusting | bounded | marked)
            | .process.oomScoreAdj |= ([., $score] | max)
            | (.mounts[] | select(.source == "/usr/bin/docker-init") | .options) += ["nodev"]
            | .mounts += [{destination: "/dev/umbra", type: "bind", source: "/run/umbra-trust", options: ["bind", "ro"]}]'
        ;;
    esac
    previous=$argument
done
exec runc "$@"
