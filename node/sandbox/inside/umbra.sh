#!/bin/sh
# The `umbra` command inside a sandbox. It can only call the gateway's internal API, and has no key.
set -eu
call_api() { exec curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 "$@"; }

case ${1:-}/$# in
why/1) call_api http://umbra.internal/why ;;
request/[4-9] | request/??*)
    method=$2 url=$3
    shift 3
    call_api --data-urlencode "method=$method" --data-urlencode "url=$url" --data-urlencode "reason=$*" \
        http://umbra.internal/request
    ;;
esac
cat <<'USAGE'
This is an Umbra sandbox. Every request out of it passes a gateway that enforces the team's policy.

  umbra why                         what was blocked lately, and why
  umbra request METHOD URL REASON   ask the sandbox's owner to allow a request

Example:
  umbra request GET https://example.com/docs 'The task needs this API reference.'

Umbra's other commands are for people, outside the sandbox.
USAGE
case ${1:-help} in help | --help | -h) ;; *) exit 4 ;; esac
