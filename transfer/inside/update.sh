# shellcheck shell=bash
# Adds the user's newer commits to the repositories of the checkout $1. The archive on standard input holds
# `git/N` for each repository, as for put.sh. Each further pair of arguments is a repository, and the commit
# that its task's changes are now counted from.
checkout=$(realpath -- "$1")
shift
stage=$(mktemp -d "$checkout/.git/umbra-update.XXXXXX")
trap 'rm -rf "$stage"' EXIT
tar -C "$stage" -xm --read-full-records --blocking-factor=128
[ -e "$stage/complete" ] || { echo 'the archive is truncated' >&2 && exit 1; }
for ((number = 0; $# > 0; number++)); do
    new=$stage/git/$number
    cd "$checkout/$1" || exit
    common=$(git rev-parse --path-format=absolute --git-common-dir)
    if [ -e "$new/shallow" ]; then
        git cat-file --batch-check <"$new/shallow" | sed -n 's/ missing$//p' >"$stage/shallow"
        [ ! -s "$stage/shallow" ] || cat "$stage/shallow" >>"$common/shallow"
    fi
    cp -rln "$new/objects" "$common/" || [ $? = 1 ]
    [ ! -d "$new/lfs" ] || cp -rln "$new/lfs" "$common/" || [ $? = 1 ]
    git for-each-ref --format='delete %(refname)' refs/remotes/laptop/ | git update-ref --no-deref --stdin
    {
        sed -n 's|^\([0-9a-f]*\) refs/heads/\(.*\)|update refs/remotes/laptop/\2 \1|p' "$new/packed-refs"
        [ -z "$2" ] || printf 'update %s %s\n' refs/umbra/upstream "$2" refs/remotes/laptop/HEAD "$2"
    } | git update-ref --no-deref --stdin
    shift 2
done
