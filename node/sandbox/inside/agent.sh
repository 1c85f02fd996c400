#!/bin/bash
# Starts the agent $1, as its file in the device's catalog says. That file's `start` runs at the end of
# this script, with the functions and variables that docs/specs/agents.md lists.
# shellcheck disable=SC2034,SC2317
set -euo pipefail
agent=$1
shift
prefix=/opt/umbra/agents/$agent

# The agent gets a folder of its own, unless the sandbox has its program from elsewhere.
install_agent() (
    [ -n "${UMBRA_AGENT_INSTALL:-}" ] && ! command -v "$agent" >/dev/null || return 0
    [ -d "$prefix" ] || sudo install -d -o "$EUID" "$prefix"
    exec 8<"$prefix"
    flock 8
    [ "$(cat "$prefix/installed" 2>/dev/null)" != "$UMBRA_AGENT_INSTALL" ] || return 0
    echo "Installing $agent. This is done once in each sandbox." >&2
    export PREFIX=$prefix NPM_CONFIG_PREFIX=$prefix UV_TOOL_DIR=$prefix/tools UV_TOOL_BIN_DIR=$prefix/bin
    # A checkout's own settings must not choose what is installed.
    if ! said=$(cd "$prefix" && PATH=$prefix/bin:$PATH bash -ec "$UMBRA_AGENT_INSTALL" 2>&1 </dev/null); then
        tail -n 12 <<<"$said" >&2
        echo "cannot install $agent${UMBRA_AGENT_REGISTRY:+; it needs a profile from the template $UMBRA_AGENT_REGISTRY}" >&2
        exit 255
    fi
    echo "$UMBRA_AGENT_INSTALL" >"$prefix/installed"
)

# Applies a jq filter to a JSON file, and creates the file if it is missing.
edit_json() {
    local file=$1 edited
    shift
    mkdir -p "${file%/*}"
    [ -s "$file" ] || echo '{}' >"$file"
    if edited=$(jq "$@" "$file") && [ "$edited" != "$(jq . "$file")" ]; then
        echo "$edited" >"$file.$$" && mv "$file.$$" "$file"
    fi
}

has_argument() {
    local argument
    for argument in "${arguments[@]}"; do [[ ! $argument =~ ^($1)(=|$) ]] || return 0; done
    return 1
}

# Keeps only the options among the arguments, and so drops the prompt. The help in $1 says which take values.
drop_prompt() {
    local argument values=0 kept=() line
    for argument in "${arguments[@]}"; do
        if [[ $argument = -[-a-zA-Z]* && $argument != *' '* || $argument = --*=* ]]; then
            line=$(grep -m 1 -E -- "^ +(-[-a-zA-Z]+, )*${argument//[^-a-zA-Z]/_}[, ]" <<<"$1" | sed -E 's/([^ ])  .*/\1/') || true
            case $line in *...*) values=99 ;; *'<'*) values=1 ;; *) values=0 ;; esac
            kept+=("$argument")
        elif ((values-- > 0)); then
            kept+=("$argument")
        fi
    done
    arguments=("${kept[@]}")
}

# Whether the agent starts with no prompt. The arguments are the command that prints its help.
has_no_prompt() (
    given=${#arguments[@]}
    ((given == 0)) || drop_prompt "$("$@")"
    ((given == ${#arguments[@]}))
)

# Prints a JSON object with a task's hook for each EVENT=STATE. Outside a task they do nothing.
hooks() {
    jq -nc '[$ARGS.positional[] | split("=") | {(.[0]): "/run/umbra/task.sh hook \(.[1])"}] | add // {}' --args "$@"
}

# After a restart, replaces the first prompt. The options $2 give a prompt, and $1 is the one for the new one.
# An agent that is started with no arguments waits for its user.
resume_with() {
    local kept=() argument is_value=
    [ -z "${UMBRA_TASK:-}" ] || ((${#arguments[@]})) || touch "$task/waiting"
    [ -n "$is_interrupted" ] || return 0
    local option=$1
    for argument in "${arguments[@]}"; do
        if [[ $argument =~ ^($2)(=|$) ]]; then option=${BASH_REMATCH[1]} is_value=
        elif [[ $argument = -* && $argument != *' '* ]]; then kept+=("$argument") is_value=yes
        elif [[ -n $is_value && $argument != *' '* ]]; then kept+=("$argument") is_value=
        fi
    done
    arguments=("${kept[@]}")
    ((${#next_prompt[@]} == 0)) || arguments+=(${option:+"$option"} "${next_prompt[1]}")
}

install_agent
[ -z "${UMBRA_ONLY_INSTALL:-}" ] || exit 0
PATH=$PATH:$prefix/bin
start=${UMBRA_AGENT_START:?start an agent with \`umbra agent\`}
unset UMBRA_AGENT_{INSTALL,REGISTRY,START}
arguments=("$@")
folder=~/.umbra/agents/$agent
notice="You are running in an Umbra sandbox, where you have sudo. Every network request passes a gateway that \
enforces your team's policy and adds the real credentials, so the placeholders in your environment are correct. \
If a request is blocked, \`umbra why\` says why, and \`umbra request METHOD URL REASON --wait\` asks a person to allow it."
conversation='' next_prompt=()
if [ -n "${UMBRA_TASK:-}" ]; then
    task=~/.umbra/tasks/$UMBRA_TASK
    folder=$task/$agent
    export UMBRA_AGENT=$agent
    notice+=" Commit your work on the branch $UMBRA_BRANCH, which your user will review. It is the only branch that you may push."
    conversation=$(cat "$task/$agent.id" 2>/dev/null) || true
    [ "${UMBRA_INTERRUPTED:-}" != working ] || next_prompt=(-- 'The sandbox was restarted, which ended every program in it. Go on with your work.')
fi
is_interrupted=${conversation:+${UMBRA_INTERRUPTED:-}}
unset UMBRA_INTERRUPTED
mkdir -p "$folder"

eval "$start"
