# shellcheck shell=bash
# Makes the checkout $1 that of a new task, whose branch $3 takes the place of $2. If $4 is given, the
# checkout is first copied from there.
if [ -n "${4:-}" ]; then
    # A file that the agent deletes during the copy is no reason to fail.
    cp -aT --reflink=auto "$4" "$1" 2>/dev/null || sudo -n cp -aT --reflink=auto "$4" "$1"
fi
cd "$1" || exit
# The first task's git may have been in the middle of a command.
find .git -name objects -prune -o -name '*.lock' -type f -exec rm -f {} +
# The copies have new inodes, so every git command would read them all until the index is refreshed.
git update-index -q --unmerged --refresh >/dev/null || true
switch_to "$3"
! git merge-base --is-ancestor "refs/heads/$2" HEAD 2>/dev/null || git update-ref -d "refs/heads/$2"
