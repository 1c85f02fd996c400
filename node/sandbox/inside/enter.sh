#!/bin/sh
# Runs inside a dev container. $2 is the folder that devcontainer.sh has prepared for it.
set -eu
state=$2

case $1 in
prepare)
    # As root, gives the container what Umbra's scripts and the agents need, wherever it has none of its own.
    link() { [ -e "$2" ] || { mkdir -p "${2%/*}/" && ln -s "$1" "$2"; } 2>/dev/null || true; }
    link "$state/bin/bash" /bin/bash
    link /run/umbra/cargo.toml /.cargo/config.toml
    # A container with musl lacks the C library for which the agents are built.
    for loader in /opt/umbra-usr/lib/*-linux-gnu/ld-linux-*.so.?; do
        libraries=${loader%/*}
        if [ ! -e "/lib64/${loader##*/}" ] && [ ! -e "/lib/${loader##*/}" ]; then
            link "$libraries" "/usr/lib/${libraries##*/}"
            link "$loader" "/lib64/${loader##*/}"
            link "$loader" "/lib/${loader##*/}"
        fi
    done
    ;;
run)
    # shellcheck source=/dev/null
    . "$state/$UMBRA_COMMAND.variables"
    # The C library would take a zone that the image lacks for an abbreviation of UTC.
    case ${TZ:-} in */*) [ -e "/usr/share/zoneinfo/$TZ" ] || unset TZ ;; esac
    export PATH="$PATH:$state/bin" GIT_CONFIG_SYSTEM="${GIT_CONFIG_SYSTEM:-$state/gitconfig}" LANG="${LANG:-C.UTF-8}"
    [ -e ~/.umbra ] || ln -s /opt/umbra-home ~/.umbra 2>/dev/null || true
    # The user's own settings for agents. BusyBox's cp cannot leave existing files alone within a folder.
    if [ -d /opt/umbra-home/settings ]; then
        (cd /opt/umbra-home/settings && find . -type f | while IFS= read -r file; do
            [ -e ~/"$file" ] || { mkdir -p ~/"${file%/*}" && cp "$file" ~/"$file"; }
        done) || true
    fi
    cd "./$3" 2>/dev/null || true
    shift 3
    exec "$@"
    ;;
esac
