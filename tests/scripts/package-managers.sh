#!/bin/bash
# Runs in a sandbox. Publishes one small package of each kind, and fetches it as dev and as root.
files=https://files.example.test
put() { curl -fsS -X PUT -H "content-type: ${2:-application/octet-stream}" --data-binary @- "$files$1"; }

mkdir -p demo-1.0.dist-info package deb/DEBIAN crate/src "example.test/demo@v1.0.0"
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' >demo-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.0.dist-info/WHEEL
: >demo-1.0.dist-info/RECORD
python3 -m zipfile -c wheel demo-1.0.dist-info
put /demo-1.0-py3-none-any.whl <wheel
echo '<a href="/demo-1.0-py3-none-any.whl">demo-1.0-py3-none-any.whl</a>' | put /simple/demo/ text/html

echo '{"name": "demo", "version": "1.0.0"}' >package/package.json
tar cz package | put /demo.tgz

echo 'module example.test/demo' | tee example.test/demo@v1.0.0/go.mod | put /example.test/demo/@v/v1.0.0.mod
echo '{"Version": "v1.0.0"}' | put /example.test/demo/@v/v1.0.0.info
python3 -c 'import zipfile; zipfile.ZipFile("zip", "w").write("example.test/demo@v1.0.0/go.mod")'
put /example.test/demo/@v/v1.0.0.zip <zip

printf 'Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: demo\n' >deb/DEBIAN/control
dpkg-deb --build deb debs.deb >/dev/null
put /debs.deb <debs.deb
# apt keeps the dot segments of a flat repository in its requests, and this server takes paths as they come.
dpkg-scanpackages . 2>/dev/null | sed 's|: \./|: |' | curl -fsS --path-as-is -X PUT --data-binary @- "$files/./Packages"

printf '[package]\nname = "demo"\nversion = "1.0.0"\n' >crate/Cargo.toml
: >crate/src/lib.rs
git -C crate init -qb main
git -C crate add .
git -C crate -c user.name=a -c user.email=a@example.test commit -qm demo
git -C crate push -q https://api.example.test/r.git main

cat >Fetch.java <<JAVA
class Fetch { public static void main(String[] words) throws Exception { new java.net.URL("$files/demo.tgz").openStream(); } }
JAVA
# A JDK from elsewhere has roots of its own, and no hook that adds the system's.
sudo rm /etc/ssl/certs/java/cacerts
cat >fetch <<FETCH
set -eu
cd "\$(mktemp -d)"
pip install -q --index-url $files/simple --target by-pip demo
uv pip install -q --index-url $files/simple --target by-uv demo
npm install --silent --no-audit $files/demo.tgz
GOPROXY=$files GONOSUMDB=example.test go mod download example.test/demo@v1.0.0
git clone -q https://api.example.test/r.git
cargo init -q --name user --vcs none user
echo 'demo = { git = "https://api.example.test/r.git" }' >>user/Cargo.toml
cargo fetch -q --manifest-path user/Cargo.toml
java $PWD/Fetch.java
chromium-headless-shell --no-sandbox --disable-background-networking --dump-dom $files/simple/demo/ | grep demo-1.0
FETCH
bash fetch </dev/null
sudo bash fetch </dev/null
pip install -q --index-url "$files/simple" demo
npm install --global --silent --no-audit "$files/demo.tgz"
ls -d /usr/local/lib/python3*/dist-packages/demo* /usr/local/lib/node_modules/demo
echo "deb [trusted=yes] $files ./" | sudo tee /etc/apt/sources.list >/dev/null
sudo apt-get update -q </dev/null
sudo apt-get install -qy demo </dev/null
echo 'all have fetched'
