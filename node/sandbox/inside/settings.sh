#!/bin/bash
# Installs the user's own settings for agents, which the device has copied to the folder $1. A file that
# has been changed in this sandbox is left alone, and so is one that the sandbox had before.
set -euo pipefail
new=$(realpath "$1")
installed=~/.umbra/settings
mkdir -p "$installed"
cd "$installed"
if diff -rq . "$new" &>/dev/null; then exec rm -rf "$new"; fi

find . -type f -print0 | while IFS= read -rd '' path; do
    if cmp -s "$path" ~/"$path"; then rm ~/"$path"; fi
done
cp -rn "$new/." ~ || true
cd
rm -rf "$installed"
mv -T "$new" "$installed"
