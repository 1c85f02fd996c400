# shellcheck shell=bash
# Prints a pack of the repository whose git folder is $2, relative to the folder $1. The first line of
# standard input lists the receiver's shallow commits, and the rest are revisions for `git rev-list`.
cd "$1" || exit
export GIT_DIR=$2 GIT_NO_REPLACE_OBJECTS=1 GIT_GRAFT_FILE=/dev/null/none
read -ra boundary
if [ ${#boundary[@]} -gt 0 ]; then
    shallow=$(mktemp -p /dev/shm)
    trap 'rm -f "$shallow"' EXIT
    printf '%s\n' "${boundary[@]}" >"$shallow"
    export GIT_SHALLOW_FILE=$shallow
fi
git rev-list --objects --ignore-missing --missing=allow-any --stdin |
    git -c core.bigFileThreshold=8m pack-objects -q --stdout --delta-base-offset
