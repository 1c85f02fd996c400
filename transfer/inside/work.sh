# shellcheck shell=bash
# Functions for a task's repositories. Each works on the repository in the current folder.

# Prints the path of each linked worktree. Ubuntu 22.04's git has no -z for this.
linked_worktrees() { git worktree list --porcelain | sed -n '1!s/^worktree //p'; }

# Prints a commit of the working tree on top of HEAD, or HEAD itself if nothing has changed. It is also kept as
# the ref $1 or refs/umbra/work, and the same tree gives the same commit again. The index and the branches are not touched.
commit_work() (
    ref=${1:-refs/umbra/work}
    head=$(git rev-parse -q --verify HEAD) || true
    index=$(git rev-parse --git-path index)
    GIT_INDEX_FILE=$(mktemp -p /dev/shm)
    trap 'rm -f "$GIT_INDEX_FILE"' EXIT
    cp -p "$index" "$GIT_INDEX_FILE" 2>/dev/null || rm "$GIT_INDEX_FILE"
    export GIT_INDEX_FILE
    git -c core.safecrlf=false add --all --sparse --ignore-errors 2>/dev/null || git update-ref refs/umbra/incomplete "$(git write-tree)"
    # A worktree inside this one has a commit of its own, and is no submodule.
    linked_worktrees | while IFS= read -r folder; do
        [[ $folder != "$(pwd -P)"/* ]] || git update-index --force-remove -- "${folder#"$(pwd -P)"/}"
    done
    tree=$(git write-tree) || exit
    work=$head
    if [ "$tree" != "$(git rev-parse -q --verify 'HEAD^{tree}' || git hash-object -t tree /dev/null)" ]; then
        work=$(git rev-parse -q --verify "$ref") || true
        if [ "$(git log -1 --no-show-signature --format=%T:%P "$work" -- 2>/dev/null)" != "$tree:$head" ]; then
            name=$(git config user.name) || name=Umbra
            email=$(git config user.email) || email=umbra@localhost
            work=$(git -c user.name="$name" -c user.email="$email" commit-tree --no-gpg-sign -m 'Uncommitted work' ${head:+-p "$head"} "$tree") || exit
        fi
    fi
    if [ -n "$work" ]; then git update-ref "$ref" "$work"; else git update-ref -d "$ref"; fi
    echo "$work"
)

# Puts HEAD on the new branch $1. The files and any merge in progress stay as they are.
switch_to() {
    local head above=$1
    head=$(git rev-parse -q --verify HEAD) || true
    # A branch called `umbra` would be in the way of `umbra/NAME`. It is only a copy of the user's.
    while [[ $above = */* ]]; do
        above=${above%/*}
        ! git show-ref -q --verify "refs/heads/$above" || git update-ref --no-deref -d "refs/heads/$above"
    done
    [ -z "$head" ] || git update-ref "refs/heads/$1" "$head"
    git symbolic-ref HEAD "refs/heads/$1"
}

# Keeps the NUL-terminated paths in the file $1 out of any commit of all changes. Their list is stored,
# and its time shows which files have been edited since.
keep_private() {
    cp "$1" "$(git rev-parse --git-path umbra-private)"
    [ -s "$1" ] || return 0
    git ls-files -z | sort -z | comm -z12 - "$1" | git update-index -z --skip-worktree --stdin
    mkdir -p .git/info
    git ls-files -z --others --exclude-standard | sort -z | comm -z12 - "$1" |
        sed -z 's/[][*?\\ ]/\\&/g; s/[\n\r]/?/g; s|^|/|' | tr '\0' '\n' >>.git/info/exclude
}
