# shellcheck shell=bash
# Makes the folder $1, which may hold an earlier copy of a checkout, ready for a new one.
#
# If $2 is "snapshot", only the files that git ignores are kept, such as installed packages. If it is "seed",
# the folder is as it was sent, or is first copied from $3. Standard input then lists the paths to delete,
# an empty path, and the git folders, of which only the objects are kept. Each path ends with a NUL.
[ -z "${3:-}" ] || { mkdir -p "${1%/*}" && cp -aT --reflink=auto "$3" "$1"; }
[[ $2 = seed || -e $1/.git ]] || exit 0
cd "$1" || exit
if [ "$2" = snapshot ]; then
    git ls-files -z --cached --others --exclude-standard | xargs -0r rm -rf --
    rm -rf .git
    find . -mindepth 1 -type d -empty -delete 2>/dev/null || true
    exit
fi
while IFS= read -rd '' path && [ -n "$path" ]; do printf './%s\0' "$path"; done | xargs -0r rm -rf
while IFS= read -rd '' path; do
    find "./$path" -mindepth 1 -maxdepth 1 ! -name objects ! -name lfs -exec rm -rf {} +
done
