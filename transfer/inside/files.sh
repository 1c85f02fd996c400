# shellcheck shell=bash
# Prints a tar archive of the files named on standard input, NUL-terminated and relative to the folder $1.
# Unreadable files are skipped. Exit code 1 from tar only means that a file changed while it was read.
cd "$1" || exit
tar -c --blocking-factor=128 --ignore-failed-read --hard-dereference --no-recursion --null -T - || [ $? = 1 ]
