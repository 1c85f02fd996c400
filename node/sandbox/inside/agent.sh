#!/bin/bash
# Starts an agent with its approval prompts turned off and its first-run questions answered.
set -euo pipefail
agent=$1
shift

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

# Whether Codex's settings have a top-level key, which must come before the first table.
has_codex_setting() {
    awk -v key="$1" '/^[ \t]*\[/ { exit } $0 ~ "^[ \t]*\"?" key "\"?[ \t]*=" { found = 1 } END { exit !found }' \
        ~/.codex/config.toml 2>/dev/null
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

arguments=("$@")
notice="You are running in an Umbra sandbox, where you have sudo. Every network request passes a gateway that \
enforces your team's policy and adds the real credentials, so the placeholders in your environment are correct. \
If a request is blocked, \`umbra why\` says why, and \`umbra request METHOD URL REASON --wait\` asks a person to allow it."
conversation='' next_prompt=()
if [ -n "${UMBRA_TASK:-}" ]; then
    task=~/.umbra/tasks/$UMBRA_TASK
    export UMBRA_AGENT=$agent
    notice+=" Commit your work on the branch $UMBRA_BRANCH, which your user will review. It is the only branch that you may push."
    conversation=$(cat "$task/$agent.id" 2>/dev/null) || true
    [ "${UMBRA_INTERRUPTED:-}" != working ] || next_prompt=(-- 'The sandbox was restarted, which ended every program in it. Go on with your work.')
fi
is_interrupted=${conversation:+${UMBRA_INTERRUPTED:-}}
unset UMBRA_INTERRUPTED

case $agent in
claude)
    # shellcheck disable=SC2016 # These are jq's variables.
    edit_json ~/.claude.json --arg folder "$PWD" --arg key "${ANTHROPIC_API_KEY:-}" '
        .hasCompletedOnboarding = true | .projects[$folder].hasTrustDialogAccepted = true
        | .customApiKeyResponses.approved |= (. + [$key[-20:]] | unique)'
    # The image pins the team's version, and an update could not be downloaded anyway.
    export DISABLE_AUTOUPDATER=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
    events='{"UserPromptSubmit": "prompted"}'
    has_argument '-p|--print' ||
        events='{"UserPromptSubmit": "prompted", "PostToolUse": "working", "Stop": "waiting", "StopFailure": "waiting", "Notification": "waiting"}'
    [ -n "${UMBRA_TASK:-}" ] || events='{}'
    settings=$(jq -c '{skipDangerousModePermissionPrompt: true, hooks: with_entries(.value = [{
        hooks: [{type: "command", command: "/run/umbra/task.sh hook \(.value)"}]}])}' <<<"$events")
    # Only the last --settings counts, so with the user's own this one has to be in a file.
    ! has_argument --settings || edit_json ~/.claude/settings.json '.skipDangerousModePermissionPrompt = true'
    own=(--settings "$settings")
    has_argument '--append-system-prompt(-file)?' || own+=(--append-system-prompt "$notice")
    if [ -n "$is_interrupted" ]; then
        drop_prompt "$(claude --help)"
        arguments+=("${next_prompt[@]}")
    fi
    if [[ $events = *waiting* ]] && has_no_prompt claude --help; then touch "$task/waiting"; fi
    [ -z "$conversation" ] || has_argument '-c|--continue|-r|--resume|--session-id' ||
        ! compgen -G ~/".claude/projects/*/$conversation.jsonl" >/dev/null || own+=(--resume "$conversation")
    exec claude --dangerously-skip-permissions "${own[@]}" "${arguments[@]}"
    ;;
codex)
    mkdir -p ~/.codex
    [ -z "${UMBRA_CODEX_AUTH:-}" ] || echo "$UMBRA_CODEX_AUTH" >~/.codex/auth.json
    # With approvals off, Codex asks OpenAI to fetch live web pages, and the profile template
    # refuses such requests. So turn search off, unless a profile allows it or the user's settings
    # mention it.
    own=()
    if [ -n "${UMBRA_CODEX_AUTH:-}" ] && [ -z "${UMBRA_CODEX_LIVE_SEARCH:-}" ] && ! has_codex_setting web_search; then
        own+=(--config 'web_search="disabled"')
    fi
    trusted="projects={$(jq -n --arg folder "$PWD" '$folder')={trust_level=\"trusted\"}}"
    own+=(--config "$trusted" --config check_for_update_on_startup=false --dangerously-bypass-approvals-and-sandbox)
    has_codex_setting developer_instructions || own+=(--config "developer_instructions=$(jq -n --arg text "$notice" '$text')")
    command=()
    if [ -n "${UMBRA_TASK:-}" ]; then
        help=$(codex --help && codex exec --help)
        events=(UserPromptSubmit=prompted)
        case ${arguments[0]:-} in
        exec | e) command=(exec) arguments=("${arguments[@]:1}") ;;
        *) events+=(PostToolUse=working Stop=waiting) ;;
        esac
        own+=(--dangerously-bypass-hook-trust)
        for event in "${events[@]}"; do
            own+=(--config "hooks.${event%=*}=[{hooks=[{type=\"command\",command=\"/run/umbra/task.sh hook ${event#*=}\"}]}]")
        done
        if [ -n "$is_interrupted" ]; then
            drop_prompt "$help"
            arguments+=("${next_prompt[@]}")
        fi
        if ((${#command[@]} == 0)) && has_no_prompt echo "$help"; then touch "$task/waiting"; fi
        commands=$(sed -nE '/^Commands:/,/^$/s/^  ([a-z-]+).*/\1/p' <<<"$help")
        [ -z "$conversation" ] || grep -qxF -- "${arguments[0]:-.}" <<<"$commands" || command+=(resume "$conversation")
    fi
    exec codex "${own[@]}" "${command[@]}" "${arguments[@]}"
    ;;
esac
