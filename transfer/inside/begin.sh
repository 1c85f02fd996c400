# shellcheck shell=bash
# Starts a task's branch $2 in the checkout $1. Each further pair of arguments is a repository and whether it
# has uncommitted changes. Standard input lists each repository's private files, and ends each list with an
# empty path. Prints a line for each repository: the commit of its uncommitted changes, if any.
cd "$1" || exit
branch=$2
shift 2
private=$(mktemp -p /dev/shm)
while [ $# -gt 0 ]; do
    while IFS= read -rd '' path && [ -n "$path" ]; do printf '%s\0' "$path"; done | sort -z >"$private"
    (
        cd "$1" || exit
        keep_private "$private"
        [ "$1" != ./ ] || { switch_to "$branch" && git config push.autoSetupRemote true; }
        git update-ref refs/umbra/upstream HEAD 2>/dev/null || true
        start=
        if [ "$2" = true ]; then
            git update-index -q --refresh >/dev/null || true
            start=$(commit_work)
            [ "$start" != "$(git rev-parse -q --verify HEAD)" ] || start=
        fi
        [ -z "$start" ] || git update-ref refs/umbra/start "$start"
        echo "$start"
    ) </dev/null
    shift 2
done
rm "$private"
