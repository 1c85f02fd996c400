# shellcheck shell=bash
# Describes the path $1 in NUL-terminated fields. A file gives "file MODE SIZE" and its bytes. A folder gives
# "folder", its absolute path, and four fields for each entry: kind and mode, stat data, path, link target.
if [ -d "$1" ]; then
    cd "$1" || exit
    printf 'folder\0'
    realpath -z .
    entry='%y %m\0%i %s %T@ %C@\0%P\0%l\0'
    find . -mindepth 1 -ignore_readdir_race -name .git -printf "$entry" -prune -o -printf "$entry"
else
    [ -e "$1" ] || { echo "${1#./}: No such file or directory" >&2 && exit 1; }
    stat -L --printf 'file %a %s\0' "$1"
    cat <"$1"
fi
