#!/bin/bash
# Runs a task's command, and reports on it. Each task has a folder in ~/.umbra/tasks, with:
#
#   checkout      a link to its checkout        lock          held while its session runs
#   exit          its command's exit code       waiting       exists while its agent waits for the user
#   log, log.old  its output                    AGENT.id      the id of that agent's conversation
#   branch        its branch's name
set -euo pipefail
# The agent may have deleted /etc/passwd, so the user is given by number. In a dev container, a hook may be root's.
[ "$EUID" != 0 ] || [ "$1" = hook ] || exec setpriv --reuid "$(stat -c %u /run/umbra-sessions)" --regid "$(stat -c %g /home/dev)" --clear-groups env HOME=/home/dev "$0" "$@"
all=~/.umbra/tasks
task=$all/${2:-}
sessions=/run/umbra/sessions.sh

is_running() { [ -e "$1/lock" ] && ! flock --nonblock --shared "$1/lock" true; }

# Prints the state, the time at which it began, and for "ended" the exit code if there is one.
state_of() {
    if ! is_running "$1"; then
        echo "ended $(stat -c %.Y "$1/exit" 2>/dev/null) $(cat "$1/exit" 2>/dev/null)"
    elif [ -e "$1/waiting" ]; then
        echo "waiting $(stat -c %.Y "$1/waiting")"
    else
        echo working
    fi
}

# Prints the number of the task's commits, and of the files that it has changed, committed or not.
counts_of() {
    cd "$1/checkout" || return
    export GIT_OPTIONAL_LOCKS=0
    local upstream base start branch left=
    # Like a pull, this takes the task's branch if the agent has checked out something else.
    branch=refs/heads/$(cat "$1/branch") || true
    git merge-base --is-ancestor "$branch" HEAD || left=$(git rev-parse -q --verify "$branch") || true
    upstream=$(git rev-parse -q --verify refs/umbra/upstream) || true
    base=$(git merge-base "${left:-HEAD}" "$upstream") || base=$(git hash-object -t tree /dev/null)
    # The user's own uncommitted changes, from before the task began, are not the task's.
    start=$(git rev-parse -q --verify refs/umbra/start) || start=$base
    [[ $(git rev-parse -q --verify refs/umbra/start^ || echo "$base") = "$base" ]] || start=$base
    git rev-list --count --ignore-missing "${left:-HEAD}" ${upstream:+"^$upstream"} --
    GIT_INDEX_FILE=$(mktemp -p /dev/shm)
    trap 'rm -f "$GIT_INDEX_FILE"' EXIT
    cp -p .git/index "$GIT_INDEX_FILE" || rm "$GIT_INDEX_FILE"
    export GIT_INDEX_FILE
    # If the index is stale, as it is after a copy, this reads the files once for both of the next commands.
    git update-index -q --unmerged --refresh >/dev/null || true
    git add --intent-to-add --ignore-errors . || true
    git diff --name-only --no-renames "$start" ${left:+"$left"} -- | wc -l
}

# Turns a terminal's output into plain text. Full-screen programs move the cursor in place of spaces.
# A terminal ends its lines with a carriage return, so a line without even that is from `script`.
plain_text() {
    LC_ALL=C stdbuf -oL sed -E $'/^$/d; s/\e\\[[0-9]*[CG]/ /g; s/\e\\[[0-9;]*[BH]/\\n/g; s/\e\\[[0-?]*[ -/]*[@-~]//g
        s/\e[]P_][^\a\e]*(\a|\e\\\\)//g; s/\e[ -/]*[0-~]//g; s/\r+$//; /^Script done on .*\\[COMMAND_EXIT_CODE/d'
}

case $1 in
start)
    # Arguments: the name, how the caller is connected, the folder to start in if it still exists, and the command.
    mkdir -p "$task"
    exec 9>"$task/lock"
    flock --wait 1 9 || { echo "task $2 is running already" >&2 && exit 255; }
    if [ -n "${UMBRA_INTERRUPTED:-}" ] && [ -e "$task/waiting" ]; then UMBRA_INTERRUPTED=waiting; fi
    rm -f "$task/exit" "$task/waiting"
    touch "$task/log"
    ln -sfn "$PWD" "$task/checkout"
    echo "$UMBRA_BRANCH" >"$task/branch"
    export UMBRA_TASK=$2 UMBRA_SESSION_LOG=$task/log
    cd "$4" 2>/dev/null || true
    case $3 in
    terminal) exec $sessions named "task-$2" "$0" run "${@:5}" ;;
    detached) TERM=xterm-256color exec $sessions detached "task-$2" "$0" run "${@:5}" ;;
    piped)
        # The command gets this connection's own streams, and survives their loss.
        $sessions detached "task-$2" "$0" run-piped "${@:5}" 6<&0 7>&1 8>&2
        exec 9>&-
        flock --shared "$task/lock" true
        exit "$(cat "$task/exit" 2>/dev/null || echo 255)"
        ;;
    esac
    ;;
run | run-piped)
    exec 9>&-
    # Without a handler, Ctrl-C would end this script too, before it has recorded the exit code.
    trap : INT
    status=0
    if [ "$1" = run ]; then
        (exec -- "${@:2}") || status=$?
    else
        exec 3> >(tee -p /dev/tty >&7)
        output=$!
        exec 4> >(exec 3>&- && tee -p /dev/tty >&8)
        errors=$!
        (exec -- "${@:2}") <&6 >&3 2>&4 3>&- 4>&- 6<&- 7>&- 8>&- || status=$?
        exec 3>&- 4>&-
        # A process that the command has left in the background may keep the streams open.
        for pid in $output $errors; do timeout 5 tail --pid="$pid" -s 0.01 -f /dev/null || kill "$pid" || true; done
    fi
    echo "$status" >"$all/$UMBRA_TASK/exit"
    exit "$status"
    ;;
hook)
    # Called by the agent, with a description of the event on standard input.
    [ -n "${UMBRA_AGENT:-}" ] || exit 0
    task=$all/$UMBRA_TASK
    case $2 in
    prompted) jq -j '.session_id // .sessionId' >"$task/$UMBRA_AGENT.id" && rm -f "$task/waiting" ;;
    working) rm -f "$task/waiting" ;;
    waiting) [ -e "$task/waiting" ] || touch "$task/waiting" ;;
    esac
    ;;
wait) [ ! -e "$task/lock" ] || flock --shared "$task/lock" true ;;
stop) $sessions kill "task-$2" || true ;;
logs)
    [ -e "$task/log" ] || exit 0
    {
        cat "$task/log.old" 2>/dev/null || true
        if [ "${3:-}" = follow ]; then
            flock --shared "$task/lock" true &
            tail -c +1 -s 0.1 --pid=$! -F "$task/log" 2>/dev/null
        else
            cat "$task/log"
        fi
    } | plain_text
    ;;
list)
    # Five NUL-terminated fields for each task: name, state, "attached" or nothing, and the two counts.
    for task in "$all"/*; do
        [ -L "$task/checkout" ] || continue
        counts=()
        [ "$2" != counts ] || mapfile -t counts < <(counts_of "$task" 2>/dev/null)
        attached=
        [ ! -x "/run/umbra-sessions/task-${task##*/}/socket" ] || attached=attached
        printf '%s\0' "${task##*/}" "$(state_of "$task")" "$attached" "${counts[0]:-}" "${counts[1]:-}"
    done
    ;;
reserve)
    mkdir -p "$all"
    if [ -e "$3" ] || ! mkdir "$task" 2>/dev/null; then
        echo "this sandbox has a task or a folder called $2 already" >&2
        exit 1
    fi
    ;;
fork)
    # In a copy of the whole sandbox, the new task takes over the conversation of the task $3.
    if [ -n "$3" ] && [ -e "$all/$3" ]; then rm -rf "$task" && mv -T "$all/$3" "$task"; fi
    mkdir -p "$task"
    rm -f "$task"/{branch,exit,waiting,log,log.old}
    ln -sfn "$(realpath -- "$4")" "$task/checkout"
    ;;
remove)
    $sessions kill "task-$2" || true
    [ ! -d ~/.umbra/devcontainers ] || env --chdir "$3" /run/umbra/devcontainer.sh remove || true
    # Processes that have left the session still have the task's variable.
    sudo -n grep -lszxF "UMBRA_TASK=$2" /proc/[0-9]*/environ | cut -d / -f 3 | xargs -r sudo -n kill -KILL || true
    sudo -n rm -rf --one-file-system -- "$3" "$task"
    ;;
esac
