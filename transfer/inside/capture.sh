# shellcheck shell=bash
# Commits the uncommitted work of each repository that the arguments after the checkout $1 name.
for top in "${@:2}"; do
    (cd "$1/$top" && [ -e .git ] && git update-ref -d refs/umbra/incomplete && commit_work >/dev/null) </dev/null ||
        ! [ -e "$1/$top/.git" ]
done
