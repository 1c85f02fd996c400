# shellcheck shell=bash
# Unpacks an archive into a staging folder, and moves it into place only if it is complete.
#
# Arguments: the destination, the name to use if that is an existing folder, and "file" or "folder".
# The archive holds `files`, `git/N` for each repository, `repositories` with their paths, and `complete`.
# For a folder, prints its absolute path, the ref prefix of any replaced work, and each file's stat data and path.
to=$1 name=$2 kind=$3
fail() { echo "$*" >&2 && exit 1; }

[ ! -d "$to" ] || to=$to/$name
[[ $kind = folder || $to != */ ]] || fail "there is no folder $to"
IFS= read -rd '' to < <(realpath -mz -- "$to")
ancestor=$to
until [ -d "$ancestor/" ]; do ancestor=${ancestor%/*}; done
[[ $kind = folder || $ancestor = "${to%/*}" ]] || fail "there is no folder ${to%/*}, or $to is a folder"

# Stage on the destination's file system, since a rename cannot cross file systems.
stages=$PWD/.cache/umbra
mkdir -p "$stages" 2>/dev/null || stages=/tmp
[[ ! -w $ancestor/ || $(stat -c %d "$stages") = $(stat -c %d "$ancestor/") ]] || stages=$ancestor/
find "$stages" -maxdepth 1 -name '.umbra-copy.*' -mtime +0 -exec rm -rf {} + 2>/dev/null || true
stage=$(mktemp -d "$stages/.umbra-copy.XXXXXX")
trap 'rm -rf "$stage"' EXIT
trap '' HUP PIPE
cd "$stage" || exit
tar -xm --read-full-records --blocking-factor=128
[ -e complete ] || fail "the archive is truncated"

if [ "$kind" = file ]; then
    if [[ -e $to && (! -f $to || ! -w $ancestor/) ]]; then cat files >"$to"; else mv -fT files "$to"; fi
    exit
fi

saved=refs/umbra/replaced-$(date +%s.%N)
# Merges the new repository $1 into the existing $2. Commits and edits that only $2 has are saved under $saved.
merge_repository() {
    local new=$1 old=$2 oid ref detached
    git() { command git -c core.hooksPath=/dev/null --git-dir="$old" "$@"; }
    save() { [ -z "$1" ] || git merge-base --is-ancestor "$1" "$2" 2>/dev/null || { git update-ref "$saved/$3" "$1" && touch has-saved; }; }
    common=$(git rev-parse --path-format=absolute --git-common-dir)
    if [ -e "$new/shallow" ]; then
        git cat-file --batch-check <"$new/shallow" | sed -n 's/ missing$//p' >shallow
        [ ! -s shallow ] || cat shallow >>"$common/shallow"
    fi
    cp -rln "$new/objects" "$common/" || [ $? = 1 ]
    [ ! -d "$new/lfs" ] || cp -rln "$new/lfs" "$common/" || [ $? = 1 ]
    [[ $old != */.git ]] || save "$(cd "${old%.git}" && git stash create 2>/dev/null)" HEAD uncommitted
    detached=$(git symbolic-ref -q HEAD >/dev/null || git rev-parse HEAD)
    save "$detached" "$(command git --git-dir="$new" rev-parse -q --verify HEAD || true)" HEAD
    git for-each-ref --format='%(objectname) %(refname)' | sort >old-refs
    sort "$new/packed-refs" | comm -23 - old-refs >changed-refs
    while read -r oid ref; do
        [[ $ref = refs/remotes/* ]] || save "$(git rev-parse -q --verify "$ref" || true)" "$oid" "${ref#refs/}"
        echo "update $ref $oid"
    done <changed-refs >updates
    git update-ref --no-deref --stdin <updates
    if ref=$(command git --git-dir="$new" symbolic-ref -q HEAD); then
        git symbolic-ref HEAD "$ref"
    else
        git update-ref --no-deref HEAD "$(cat "$new/HEAD")"
    fi
    [ ! -e "$new/index" ] || mv -f "$new/index" "$(git rev-parse --absolute-git-dir)/index"
    unset -f git
}

# Prints the first staged entry that passes the `find` test $1 and whose destination passes the test $2.
find_conflict() {
    # shellcheck disable=SC2086 # Each test is several arguments.
    (cd files && find . $1 -print0) |
        (cd "$to" && xargs -0r sh -c 'find "$@" -maxdepth 0 '"$2"' -print -quit 2>/dev/null; true' sh) | sed -n 1p
}

mapfile -td '' git_paths <repositories
for number in "${!git_paths[@]}"; do
    git_path=${git_paths[number]}
    [[ -f $to/$git_path || -e $to/$git_path/HEAD ]] || { mv -T "git/$number" "files${git_path:+/$git_path}" && unset 'git_paths[number]'; }
done
if [ -e "$to" ]; then
    # Every step that can fail comes before the first file is replaced.
    found=$(find_conflict '-type d' '! -type d')$(find_conflict '! -type d' '-type d')
    [ -z "$found" ] || fail "$to/${found#./} is a file on one side and a folder on the other"
    (cd files && find . -type d -print0) | (cd "$to" && xargs -0 mkdir -p)
    found=$(find_conflict '-type d' '! -writable')
    [ -z "$found" ] || fail "cannot write to $to/${found#./}"
    for number in "${!git_paths[@]}"; do
        merge_repository "$stage/git/$number" "$to/${git_paths[number]}"
    done
    cp -rlP --remove-destination files/. "$to"
    rm -rf files
else
    mkdir -p "${to%/*}/"
    mv -T files "$to"
fi

printf '%s\0' "$to" "$([ ! -e has-saved ] || echo "$saved/")"
find "$to/" -name .git -prune -o -type f ! -newer complete -printf '%i %s %T@ %C@\0%P\0' 2>/dev/null || true
# Changes are detected by file times, so wait for the next clock tick before anything can edit the files.
touch complete
until [ repositories -nt complete ]; do touch repositories; done
