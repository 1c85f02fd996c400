# shellcheck shell=bash
# Prints an archive of the files whose paths are on standard input, in the folder $1. It leaves out
# any that it cannot read. tar exits with 1 if a file changed while it was read.
cd "$1" || exit
tar -c --blocking-factor=128 --ignore-failed-read --hard-dereference --no-recursion --null -T - || [ $? = 1 ]
