#!/bin/sh
# The `umbra` of a sandbox. It can ask, and it holds no key with which to sign anything.
set -eu
ask() { exec curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 "$@"; }

case ${1:-}/$# in
why/1) ask http://umbra.internal/why ;;
request/[4-9] | request/??*)
    method=$2 url=$3
    shift 3
    ask --data-urlencode "method=$method" --data-urlencode "url=$url" --data-urlencode "reason=$*" \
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
