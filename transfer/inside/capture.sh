# shellcheck shell=bash
# Commits the uncommitted work of each repository that the arguments after the checkout $1 name, and of its
# linked worktrees. Prints "left PATH" for each changed file that no commit can hold.

# Keeps the work of each linked worktree as refs/umbra/worktrees/ID, unless a branch has all of it.
capture_worktrees() {
    local folder id kept=/
    while IFS= read -r folder; do
        id=$(git -C "$folder" rev-parse --absolute-git-dir 2>/dev/null) || continue
        id=${id##*/}
        (cd "$folder" && commit_work "refs/umbra/worktrees/$id" >/dev/null) </dev/null || printf 'left %s\n' "$folder"
        [[ $(git rev-parse -q --verify "refs/umbra/worktrees/$id") = "$(git -C "$folder" rev-parse -q --verify HEAD)" ]] &&
            git -C "$folder" symbolic-ref -q HEAD >/dev/null || kept+=$id/
    done < <(linked_worktrees)
    git for-each-ref --format='%(refname:lstrip=3)' refs/umbra/worktrees | while read -r id; do
        [[ $kept = */"$id"/* ]] || git update-ref -d "refs/umbra/worktrees/$id"
    done
}

# Prints the files that have been edited since the task began, of those that are private or that git is told to overlook.
hidden_edits() {
    local private
    private=$(git rev-parse --git-path umbra-private)
    [ -e "$private" ] || return 0
    # shellcheck disable=SC2016 # The inner shell expands these.
    { cat "$private" && git ls-files -vz | sed -zn 's/^[a-zS] //p'; } | sort -zu | sed -z 's|^|./|' |
        xargs -0r sh -c 'find "$@" -maxdepth 0 -type f -newer "$0" -print0 2>/dev/null; true' "$private"
}

for top in "${@:2}"; do
    (
        cd "$1/$top" && [ -e .git ] && git update-ref -d refs/umbra/incomplete && commit_work >/dev/null || exit
        capture_worktrees
        hidden_edits | while IFS= read -rd '' path; do
            path=${top%/}/${path#./}
            path=${path#./}
            printf 'left %s\n' "${path//$'\n'/?}"
        done
    ) </dev/null || ! [ -e "$1/$top/.git" ]
done
