#!/bin/sh
# Runs a command as a user who exists only in a mount namespace of its own, so that the machine's
# accounts stay as they are. $1 is a folder that the user owns, $2 the cache, and $3 their subordinate
# ids, as a line of /etc/subuid.
set -eu
folder=$1 cache=$2 ids=$3 program=$4
shift 4
cd "$folder"

mount -t tmpfs etc .etc
mkdir .etc/upper .etc/work
{ cat /etc/passwd && echo 'ordinary:x:61234:61234::/:/bin/sh'; } >.etc/upper/passwd
echo "$ids" | tee .etc/upper/subuid >.etc/upper/subgid
mount -t overlay etc -o lowerdir=/etc,upperdir=.etc/upper,workdir=.etc/work /etc
# The build's folders may be closed to this user.
mount --bind "$cache" cache
mount --bind "$program" umbra
UMBRA_CACHE=$folder/cache exec setpriv --reuid 61234 --regid 61234 --clear-groups "$folder/umbra" "$@"
