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

case $agent in
claude)
    # shellcheck disable=SC2016 # These are jq's variables.
    edit_json ~/.claude.json --arg folder "$PWD" --arg key "${ANTHROPIC_API_KEY:-}" '
        .hasCompletedOnboarding = true | .projects[$folder].hasTrustDialogAccepted = true
        | .customApiKeyResponses.approved |= (. + [$key[-20:]] | unique)'
    edit_json ~/.claude/settings.json '.skipDangerousModePermissionPrompt = true'
    # The image pins the team's version, and an update could not be downloaded anyway.
    export DISABLE_AUTOUPDATER=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
    exec claude --dangerously-skip-permissions "$@"
    ;;
codex)
    mkdir -p ~/.codex
    [ -z "${UMBRA_CODEX_AUTH:-}" ] || echo "$UMBRA_CODEX_AUTH" >~/.codex/auth.json
    # With approvals off, Codex asks OpenAI to fetch live web pages, and the profile template
    # refuses such requests. So turn search off, unless a profile allows it or the user's settings
    # mention it.
    search=()
    if [ -n "${UMBRA_CODEX_AUTH:-}" ] && [ -z "${UMBRA_CODEX_LIVE_SEARCH:-}" ] && ! has_codex_setting web_search; then
        search=(--config 'web_search="disabled"')
    fi
    trusted="projects={$(jq -n --arg folder "$PWD" '$folder')={trust_level=\"trusted\"}}"
    exec codex --config "$trusted" --config check_for_update_on_startup=false "${search[@]}" \
        --dangerously-bypass-approvals-and-sandbox "$@"
    ;;
esac
