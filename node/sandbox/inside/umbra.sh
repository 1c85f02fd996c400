#!/bin/sh
# The `umbra` command inside a sandbox. It can only call the gateway's internal API, and has no key.
set -eu
call_api() { curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 "$@"; }

# Waits for a person's answer, for about a day. The gateway answers with nothing every 30 s until then.
wait_for_answer() {
    for _ in $(seq 2880); do
        status=0
        answer=$(call_api --retry 5 --data '' "$@" http://umbra.internal/wait 2>/dev/null) || status=1
        [ -n "$answer" ] || [ $status = 1 ] || continue
        printf '%s\n' "${answer:-The gateway cannot be reached.}"
        exit $status
    done
    echo 'Nobody has answered within a day.'
    exit 3
}

waits=
for argument; do
    shift
    if [ "$argument" = --wait ]; then waits=1; else set -- "$@" "$argument"; fi
done

case ${1:-}/$#/$waits in
why/1/)
    call_api http://umbra.internal/why
    exit
    ;;
request/1/1) wait_for_answer ;;
request/[4-9]/* | request/[1-9][0-9]*)
    method=$2 url=$3
    shift 3
    set -- --data-urlencode "method=$method" --data-urlencode "url=$url" --data-urlencode "reason=$*"
    call_api "$@" http://umbra.internal/request
    [ -z "$waits" ] || wait_for_answer "$@"
    exit
    ;;
esac
cat <<'USAGE'
This is an Umbra sandbox. Every request out of it passes a gateway that enforces the team's policy.

  umbra why                                  what was blocked lately, and why
  umbra request METHOD URL REASON [--wait]   ask the sandbox's owner to allow a request
  umbra request --wait                       wait for the answer: exits 0 if allowed, 1 if denied

Example:
  umbra request GET https://example.com/docs 'The task needs this API reference.' --wait

Umbra's other commands are for people, outside the sandbox.
USAGE
case ${1:-help} in help | --help | -h) ;; *) exit 4 ;; esac
