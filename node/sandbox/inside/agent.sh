#!/bin/bash
# Starts an agent with its approvals off, and with its first-run questions answered.
set -euo pipefail
agent=$1
shift

# Applies a jq filter to a JSON file, which may be missing.
settle() {
    local file=$1 settled
    shift
    mkdir -p "${file%/*}"
    [ -s "$file" ] || echo '{}' >"$file"
    if settled=$(jq "$@" "$file") && [ "$settled" != "$(jq . "$file")" ]; then
        echo "$settled" >"$file.$$" && mv "$file.$$" "$file"
    fi
}

# Whether Codex's settings have a top-level key, which must come before the first table.
has_codex_setting() {
    awk -v key="$1" '/^[ \t]*\[/ { exit } $0 ~ "^[ \t]*\"?" key "\"?[ \t]*=" { found = 1 } END { exit !found }' \
        ~/.codex/config.toml 2>/dev/null
}

case $agent in
claude)
    # shellcheck disable=SC2016 # These are jq's variables.
    settle ~/.claude.json --arg folder "$PWD" --arg key "${ANTHROPIC_API_KEY:-}" '
        .hasCompletedOnboarding = true | .projects[$folder].hasTrustDialogAccepted = true
        | .customApiKeyResponses.approved |= (. + [$key[-20:]] | unique)'
    settle ~/.claude/settings.json '.skipDangerousModePermissionPrompt = true'
    # The image has the version that the team has; an update could not be downloaded anyway.
    export DISABLE_AUTOUPDATER=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
    exec claude --dangerously-skip-permissions "$@"
    ;;
codex)
    mkdir -p ~/.codex
    [ -z "${UMBRA_CODEX_AUTH:-}" ] || echo "$UMBRA_CODEX_AUTH" >~/.codex/auth.json
    # With approvals off, Codex has OpenAI open live pages for it, and the template refuses such a
    # turn. So search is off, unless a profile allows it or the user's own settings decide.
    search=()
    if [ -n "${UMBRA_CODEX_AUTH:-}" ] && [ -z "${UMBRA_CODEX_LIVE_SEARCH:-}" ] && ! has_codex_setting web_search; then
        search=(--config 'web_search="disabled"')
    fi
    trusted="projects={$(jq -n --arg folder "$PWD" '$folder')={trust_level=\"trusted\"}}"
    exec codex --config "$trusted" --config check_for_update_on_startup=false "${search[@]}" \
        --dangerously-bypass-approvals-and-sandbox "$@"
    ;;
esac
