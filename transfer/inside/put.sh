# shellcheck shell=bash
# Unpacks an archive out of sight, and moves it into place only once all of it has come.
#
# Arguments: the destination, the name to use if that is a folder already, and "file" or "folder".
# The archive holds `files`, `git/N` for each repository, `repositories` with their places, and `complete`.
# For a folder, it prints where that is, where any work that it has replaced is, and each file's stamp and path.
to=$1 name=$2 kind=$3
fail() { echo "$*" >&2 && exit 1; }

[ ! -d "$to" ] || to=$to/$name
[[ $kind = folder || $to != */ ]] || fail "there is no folder $to"
IFS= read -rd '' to < <(realpath -mz -- "$to")
near=$to
until [ -d "$near/" ]; do near=${near%/*}; done
[[ $kind = folder || $near = "${to%/*}" ]] || fail "there is no folder ${to%/*}, or $to is one"

# A rename works only within one file system.
stages=$PWD/.cache/umbra
mkdir -p "$stages" 2>/dev/null || stages=/tmp
[[ ! -w $near/ || $(stat -c %d "$stages") = $(stat -c %d "$near/") ]] || stages=$near/
find "$stages" -maxdepth 1 -name '.umbra-copy.*' -mtime +0 -exec rm -rf {} + 2>/dev/null || true
stage=$(mktemp -d "$stages/.umbra-copy.XXXXXX")
trap 'rm -rf "$stage"' EXIT
trap '' HUP PIPE
cd "$stage" || exit
tar -xm --read-full-records --blocking-factor=128
[ -e complete ] || fail "the archive was cut short"

if [ "$kind" = file ]; then
    if [[ -e $to && (! -f $to || ! -w $near/) ]]; then cat files >"$to"; else mv -fT files "$to"; fi
    exit
fi

saved=refs/umbra/replaced-$(date +%s.%N)
# Adds the new repository $1 to the one at $2. Commits and edits that only the old one has keep a ref.
merge_repository() {
    local new=$1 old=$2 oid ref was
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
    was=$(git symbolic-ref -q HEAD >/dev/null || git rev-parse HEAD)
    save "$was" "$(command git --git-dir="$new" rev-parse -q --verify HEAD || true)" HEAD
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

# Prints the first of the staged entries that pass the test $1, and whose place holds one that passes $2.
clash() {
    # shellcheck disable=SC2086 # Each test is several words.
    (cd files && find . $1 -print0) |
        (cd "$to" && xargs -0r sh -c 'find "$@" -maxdepth 0 '"$2"' -print -quit 2>/dev/null; true' sh) | sed -n 1p
}

mapfile -td '' places <repositories
for number in "${!places[@]}"; do
    place=${places[number]}
    [[ -f $to/$place || -e $to/$place/HEAD ]] || { mv -T "git/$number" "files${place:+/$place}" && unset 'places[number]'; }
done
if [ -e "$to" ]; then
    # Whatever can fail is done before the first file is replaced.
    found=$(clash '-type d' '! -type d')$(clash '! -type d' '-type d')
    [ -z "$found" ] || fail "$to/${found#./} is a file on one side and a folder on the other"
    (cd files && find . -type d -print0) | (cd "$to" && xargs -0 mkdir -p)
    found=$(clash '-type d' '! -writable')
    [ -z "$found" ] || fail "cannot write to $to/${found#./}"
    for number in "${!places[@]}"; do
        merge_repository "$stage/git/$number" "$to/${places[number]}"
    done
    cp -rlP --remove-destination files/. "$to"
    rm -rf files
else
    mkdir -p "${to%/*}/"
    mv -T files "$to"
fi

printf '%s\0' "$to" "$([ ! -e has-saved ] || echo "$saved/")"
find "$to/" -name .git -prune -o -type f ! -newer complete -printf '%i %s %T@ %C@\0%P\0' 2>/dev/null || true
# A change is seen by its time, so none may fall within the same tick of the clock as the copy.
touch complete
until [ repositories -nt complete ]; do touch repositories; done
