#!/bin/bash
# Prints a lock with today's versions. Arguments are extra packages for the sandbox.
set -euo pipefail
suite=trixie

mkdir -p apt/lists/partial apt/cache apt/none
touch apt/status
for source in "$MIRROR $suite" "$MIRROR $suite-updates" "$MIRROR $suite-backports" "$MIRROR-security $suite-security"; do
    echo "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $source main"
done >apt/sources.list
private_apt=(
    -o "Dir::State=$PWD/apt" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt/cache"
    -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o "Dir::Etc::SourceParts=$PWD/apt/none"
    -o "Dir::Etc::Preferences=$PWD/apt/status" -o "Dir::Etc::PreferencesParts=$PWD/apt/none"
    -o APT::Architecture=amd64 -o APT::Sandbox::User=root -o Acquire::ForceHash=SHA256
    -o APT::Install-Recommends=false
)
apt-get "${private_apt[@]}" --error-on=any update >&2

# pin SET COMMAND PACKAGE...
pin() {
    apt-get "${private_apt[@]}" -qq --print-uris "${@:2}" | while read -r url file _ digest; do
        url=${url//\'/} file=${file//%3a/:}
        IFS=_ read -r name version _ <<<"$file"
        echo "deb $name $version ${digest/SHA256:/sha256:} ${url#"$MIRROR"} $1"
    done
}

# Extending RTMR3 needs Linux 6.16, which is only in backports.
kernel=$(apt-cache "${private_apt[@]}" depends "linux-image-cloud-amd64/$suite-backports" |
    sed -n 's/.*Depends: linux-image-//p')
mapfile -t sandbox < <(grep '^[^#]' recipe/packages)

echo '# The inputs of the CVM images, from "umbra image lock": kind, name, version, digest, path, sets.'
echo 'version 1'
{
    (
        cd recipe
        bash pin.sh pypi
        pip install --quiet --no-deps --target python wheel/* >&2
        PYTHONPATH=python bash pin.sh conda
        bash pin.sh npm
    )
    grep '^[^#]' packages | while read -ra words; do pin "${words[0]}" install "${words[@]:1}"; done
    pin sandbox install '?essential' apt "${sandbox[@]}" "$@"
    pin kernel download "linux-"{base,binary,modules}"-$kernel"
    pin firmware download ovmf
} | sort | awk '{ key = $1 " " $2 " " $3 " " $4 " " $5 }
    key == last { printf ",%s", $6; next }
    { printf "%s%s", last ? "\n" : "", $0; last = key }
    END { print "" }'
