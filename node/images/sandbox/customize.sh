#!/bin/bash
# Runs inside the new root, once Debian's packages are installed. Its folder has the recipe, the lock
# and host-ca.crt. No package's install script is run: it would be root on this machine.
set -euo pipefail
cd "${0%/*}"
export HOME=$PWD/home TMPDIR=$PWD PYTHONPATH=$PWD/python PYTHONDONTWRITEBYTECODE=1
export PATH=/usr/local/bin:$PATH
export {NODE_EXTRA_CA_CERTS,PIP_CERT,SSL_CERT_FILE}="$PWD/host-ca.crt"
tools=/opt/umbra/tools
modules=/usr/local/lib/node_modules

useradd --create-home --uid 1000 --shell /bin/bash --password '' dev

# The lock is for x86-64. Another machine has an empty one, and pins what it is about to download.
pins() {
    if [ -s lock ]; then grep "^$1 " lock; else bash pin.sh "$1"; fi >"$1.pins"
}

echo 'I: installing Node and other tools...'
# Debian's package of pip cannot be upgraded by pip, so its wheel goes where the user's own packages do.
wheel=$(echo /usr/share/python-wheels/pip-*.whl)
python3 "$wheel/pip" install --quiet --root-user-action ignore --break-system-packages --no-index --no-compile "$wheel"
chown -R dev /usr/local/lib/python3*/dist-packages
pins pypi
awk '{ print $2 "==" $3, "--hash=" $4 }' pypi.pins >requirements
pip install --quiet --root-user-action ignore --no-deps --only-binary :all: --require-hashes --target python --requirement requirements
pins conda
grep ' [^ ]*sandbox[^ ]*$' conda.pins | python3 conda.py install $tools
grep ' [^ ]*editor[^ ]*$' conda.pins | python3 conda.py install /opt/umbra/editor
# These record when and from where each package came.
rm -r /opt/umbra/*/conda-meta
# /usr/local is left to the user, whose own versions then come first.
ln -s $tools/bin/{node,npm,npx,uv,uvx,gh} /usr/bin
# conda-forge's builds of these do not know their own versions, which Compose and many scripts check.
for plugin in compose buildx; do
    version=$(awk -v name=docker-$plugin '$2 == name { print $3 }' conda.pins)
    install -D /dev/stdin /usr/libexec/docker/cli-plugins/docker-$plugin <<PLUGIN
#!/bin/sh
case "\$1 \$2" in
docker-cli-plugin-metadata* | version* | --version* | *"$plugin version")
    $tools/bin/docker-$plugin "\$@" | sed -E 's/^dev$/$version/; s/\bdev\b|v0.0.0\+unknown/v$version/' ;;
*) exec $tools/bin/docker-$plugin "\$@" ;;
esac
PLUGIN
done
ln -s /usr/libexec/docker/cli-plugins/docker-compose /usr/bin
echo prefix=/usr/local >$tools/lib/node_modules/npm/npmrc
# node-gyp would download these headers, from a host that a profile for npm does not allow.
ln -s ../{uv,uv.h,openssl} $tools/include/node
for home in /root /home/dev; do
    headers=$home/.cache/node-gyp/$(node -p process.versions.node)
    mkdir -p "$headers"
    ln -s $tools/include "$headers"
    node -p "require('$tools/lib/node_modules/npm/node_modules/node-gyp/package.json').installVersion" >"$headers/installVersion"
    # Chromium reads only NSS's database. This module shows it the system's certificates.
    mkdir -p $home/.pki/nssdb
    printf 'library=%s\nname=System certificates\n\n' /usr/lib/*/pkcs11/p11-kit-trust.so >$home/.pki/nssdb/pkcs11.txt
done
chown -R dev: /home/dev

echo 'I: installing the agents...'
pins npm
# `npm install` takes no pins. These packages need no others, so unpacking them is enough.
while read -r _ name version digest _; do
    tarball=$(npm pack --silent "$name@$version")
    sha512sum --check --quiet <<<"${digest#sha512:}  $tarball"
    folder=$modules/${name%-linux-*}
    # An agent's program is in a package of its own, which has the platform in its name or its version.
    [[ ! $name$version =~ -linux-(x64|arm64) ]] || folder+=/node_modules/${name%-linux-*}${BASH_REMATCH[0]}
    mkdir -p "$folder"
    tar --extract --no-same-owner --strip-components 1 --file "$tarball" --directory "$folder"
done <npm.pins
npm rebuild --global --silent --ignore-scripts
ln -sf $modules/@anthropic-ai/claude-code/node_modules/@anthropic-ai/*/claude /usr/local/bin/claude

# git-lfs writes its settings in a random order, which would make each build differ.
git config --system --list | sort >settings
: >/etc/gitconfig
while IFS='=' read -r key value; do git config --system "$key" "$value"; done <settings

# Nothing of the machine that built the image stays in it.
rm -rf "$PWD" /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf /etc/dpkg/dpkg.cfg.d/99mmdebstrap
: >/etc/machine-id
