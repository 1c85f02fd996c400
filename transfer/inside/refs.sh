# shellcheck shell=bash
# Describes repositories, one fact on each line. Standard input has the NUL-terminated path of each
# repository's `.git`, or of the repository itself if it is bare, relative to the folder $1.
cd "$1" || exit
export GIT_NO_REPLACE_OBJECTS=1

describe() {
    local common own
    git rev-parse --show-object-format | sed 's/^/format /'
    common=$(git rev-parse --git-common-dir)
    own=$(git rev-parse --git-dir)
    git symbolic-ref -q HEAD | sed 's/^/branch /' || true
    git rev-parse -q --verify HEAD | sed 's/^/commit /' || true
    git for-each-ref --format='%(if)%(symref)%(then)%(else)ref %(objectname) %(refname)%(end)'
    git log -g --format='stash %H' --no-show-signature refs/stash -- 2>/dev/null || true
    # The reflogs find commits that no ref reaches, such as those made on a detached HEAD.
    git log -g --format='reflog %H' --no-show-signature --ignore-missing HEAD --branches -- 2>/dev/null | sort -u || true
    git worktree list --porcelain | sed -n '/^HEAD 0*$/d; s/^HEAD /reflog /p'
    cut -d ' ' -f 2 "$common"/worktrees/*/logs/HEAD 2>/dev/null | sed '/^0*$/d; s/^/reflog /' || true
    [ ! -f "$common/shallow" ] || sed 's/^/shallow /' "$common/shallow"
    ! git config --get-regexp '^(remote\..*\.promisor|extensions\.partialclone)$' >/dev/null || echo partial
    if [[ $(git config --bool core.sparseCheckout) = true && -e $own/info/sparse-checkout ]]; then
        awk '{ print "sparse " $0 }' "$own/info/sparse-checkout"
    fi
    git ls-files --unmerged 2>/dev/null | sed -n '1s/.*/unmerged/p' || true
    echo "lfs-dir $common/lfs/objects"
    [ ! -d "$common/lfs/objects" ] || find "$common/lfs/objects" -type f -printf 'lfs %f\n'
}

set +e
while IFS= read -rd '' git_path; do
    if [[ -d $git_path/objects ]] || GIT_DIR=$git_path git rev-parse 2>/dev/null; then
        (set -e && GIT_DIR=$git_path describe </dev/null)
        echo "end $?"
    else
        echo absent
    fi
done
