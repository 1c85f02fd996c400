#!/bin/bash
# Persistent sessions: terminals that outlive their connections. Each runs under dtach, which keeps
# no screen contents, so the output is recorded too. The device restores the screen from the record.
set -euo pipefail
all=/run/umbra-sessions
# How much of the latest output is kept, in bytes.
recent=262144

is_running() { [ -S "$1/socket" ] && [ ! -e "$1/status" ]; }

# Prints the escape sequences that last set each terminal mode, and then the latest output.
history_of() {
    head -c "-$recent" "$1/record" |
        LC_ALL=C grep -aoE $'\e(\\[\\?[0-9;]+[hl]|\\[[<>][0-9;]*[um]|[=>c])' |
        tac | awk '{ mode = $0; sub(/[hl]$/, "", mode) } !seen[mode]++' | tac | tr -d '\n' || true
    tail -c "$recent" "$1/record"
}

# Sends the session's name and history, and runs dtach. Exits with the session's status if it ended.
join() {
    local session=$1
    shift
    echo "umbra-session ${session##*/} $(history_of "$session" | base64 -w0)"
    # After a hang-up, dtach's client can deadlock while attached, and block the program forever.
    [ -e "$session/status" ] || setpriv --pdeathsig KILL dtach "$@" || true
    if status=$(cat "$session/status" 2>/dev/null); then
        rm -rf "$session"
        exit "$status"
    fi
}

attach() {
    local session=$all/$1 rows columns
    if is_running "$session"; then
        # Many programs redraw only when the size changes. Set a wrong size, which dtach then
        # corrects.
        read -r rows columns < <(stty size)
        stty -F "$(cat "$session/tty")" rows "$rows" cols $((columns + 1)) 2>/dev/null && sleep 0.1
    elif [ ! -e "$session/status" ]; then
        rm -rf "$session"
        echo "umbra-session"
        exit 255
    fi
    join "$session" -a "$session/socket" -z -r winch
}

prepare() {
    local session=$all/$1
    shift
    printf '%s\0' "$@" >"$session/command"
    # Store the mark of the guest who starts the session. See guests.rs.
    ulimit -Hx >"$session/mark"
    : >"$session/record"
}

start() {
    local session=$all/$1 rows columns
    read -r rows columns < <(stty size)
    prepare "$@"
    join "$session" -c "$session/socket" -z -r winch "$0" record "$session" "$rows" "$columns"
}

# Copies standard input, and appends it to $UMBRA_SESSION_LOG if that is set. A long log is rotated.
log() {
    [ -n "${UMBRA_SESSION_LOG:-}" ] || exec cat
    exec 3>&1
    # shellcheck disable=SC2016 # The filter's shell expands these.
    tee -p /dev/fd/3 | split --bytes 1M --suffix-length 20 --filter '
        [ "$(stat -c %s "$UMBRA_SESSION_LOG")" -lt 67108864 ] || mv "$UMBRA_SESSION_LOG" "$UMBRA_SESSION_LOG.old"
        cat >>"$UMBRA_SESSION_LOG"'
}

# Prints the id and start time of each command that an ssh connection runs outside a persistent session.
plain_sessions() {
    ps -eo pid=,ppid=,etimes=,user=,comm=,args= | awk -v now="$EPOCHSECONDS" '
        $5 ~ /^sshd/ { if ($4 == "dev") servers[$1]; next }
        !/\/run\/umbra\/(sessions|task)\.sh/ { parent[$1] = $2; age[$1] = $3 }
        END { for (pid in parent) if (parent[pid] in servers) print pid, now - age[pid] }' | sort -n
}

case $1 in
named)
    if [ -e "$all/$2/command" ] && ! is_running "$all/$2"; then rm -rf "${all:?}/$2"; fi
    if mkdir "$all/$2" 2>/dev/null; then
        start "${@:2}"
    else
        printf '%s\0' "${@:3}" | cmp -s - "$all/$2/command" || echo "$2 is running already, with another command."
        attach "$2"
    fi
    ;;
numbered)
    for name in "$2" "$2"-{2..1000}; do
        if mkdir "$all/$name" 2>/dev/null; then
            start "$name" "${@:3}"
            exit
        fi
    done
    echo "there are a thousand sessions called $2 already" >&2
    exit 255
    ;;
detached)
    session=$all/$2
    is_running "$session" || rm -rf "$session"
    mkdir "$session"
    prepare "${@:2}"
    TERM=${TERM:-xterm-256color} exec dtach -n "$session/socket" -z -r winch "$0" record "$session" 40 120
    ;;
attach) attach "$2" ;;
record)
    session=$2 status=0
    stty rows $(($3 ? $3 : 24)) cols $(($4 ? $4 : 80))
    mkfifo "$session/output"
    # The record is on a tmpfs, so it is trimmed as it grows. `read` skips the header from `script`.
    { read -r && log | split --bytes $((4 * recent)) --suffix-length 20 --filter "exec $0 keep $session"; } <"$session/output" &>/dev/null &
    script --quiet --return --flush --log-out "$session/output" --command "exec $0 run $session" || status=$?
    wait $! || true
    echo "$status" >"$session/status"
    ;;
keep)
    history_of "$2" >"$2/kept" && mv "$2/kept" "$2/record"
    exec cat >>"$2/record"
    ;;
run)
    tty >"$2/tty"
    echo $$ >"$2/leader"
    mapfile -d '' command <"$2/command"
    unset UMBRA_SESSION_LOG
    UMBRA_SESSION=${2##*/} exec "${command[@]}"
    ;;
forget-guests)
    for session in "$all"/*; do
        mark=$(cat "$session/mark") || continue
        [ "$mark" = "$(ulimit -Hx)" ] || grep -qxF "$mark" /run/umbra/guests || rm -rf "$session"
    done
    ;;
any) compgen -G "$all/*/socket" ;;
list)
    for session in "$all"/*; do
        [ -e "$session/command" ] || continue
        if [ -e "$session/status" ]; then
            state=exited
        elif [ -x "$session/socket" ]; then
            state=attached
        else
            state=detached
        fi
        printf '%s\0' "${session##*/}" "$state" "$(stat -c %Y "$session/command")" "$(tr '\0' ' ' <"$session/command" | head -c 1000)"
    done
    plain_sessions | while read -r pid started; do
        printf '%s\0' "ssh-$pid" attached "$started" "$(ps -o args= -p "$pid" | head -c 1000)"
    done
    ;;
kill)
    session=$all/$2
    if [ -e "$session/command" ]; then
        leader=$(cat "$session/leader" 2>/dev/null) || true
    else
        leader=$(plain_sessions | awk -v name="$2" '"ssh-" $1 == name { print $1 }')
        [ -n "$leader" ] || exit 3
    fi
    for signal in ${leader:+HUP TERM KILL}; do
        sudo -n pkill "-$signal" --session "$leader" || break
        for _ in {1..20}; do pgrep --session "$leader" >/dev/null && sleep 0.05; done || true
    done
    rm -rf "$session"
    ;;
esac
