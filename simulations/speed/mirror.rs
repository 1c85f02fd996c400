//! What nginx serves to git, npm and uv.

use crate::harness::HOST;
use crate::servers::Site;

/// How many packages each registry has.
pub(crate) const PACKAGES: usize = 100;

/// Adds a repository of 10,000 files and 60 MB, and packages of 64 KiB. Clients reach them at `ports`.
pub(crate) fn fill(site: &Site, ports: [u16; 2]) {
    site.sh(
        "git init -q files; cd files; head -c 60M /dev/urandom | base64 | split -b 8500 -a 4 - file-
        git add .; git -c user.name=a -c user.email=a@example.test -c gc.auto=0 commit -qm files
        git -c pack.window=0 clone -q --bare --no-local . ../www/repository.git; cd ..; rm -rf files
        git -C www/repository.git update-server-info",
    );
    let [first, second] = ports;
    site.sh(&format!(
        r#"mkdir www/npm package; cd www/npm; hosts="localhost:{first} localhost:{second} {HOST}"; mkdir $hosts; needs=
        for n in $(seq {PACKAGES}); do
            about="\"name\": \"part-$n\", \"version\": \"1.0.0\""; needs="$needs${{needs:+,}} \"part-$n\": \"1.0.0\""
            echo "{{$about}}" >../../package/package.json
            dd if=../large of=../../package/index.js bs=64K skip=$n count=1 status=none; tar -czf part-$n.tgz -C ../.. package
            for host in $hosts; do
                echo "{{$about, \"versions\": {{\"1.0.0\": {{$about, \"dist\": {{\"tarball\": \"https://$host/npm/part-$n.tgz\"}}}}}}}}" >$host/part-$n
            done
        done
        echo "{{\"dependencies\": {{$needs}}}}" >package.json"#
    ));
    site.sh(&format!(
        r#"mkdir wheel; cd wheel
        for n in $(seq {PACKAGES}); do
            about=part$n-1.0.dist-info; index=../www/pypi/part$n; wheel=part$n-1.0-py3-none-any.whl; mkdir -p $about $index
            printf 'Metadata-Version: 2.1\nName: part%s\nVersion: 1.0\n' $n | tee $about/METADATA >$index/$wheel.metadata
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$about/WHEEL
            printf '%s,,\n' part$n.py $about/METADATA $about/WHEEL $about/RECORD >$about/RECORD
            dd if=../www/large of=part$n.py bs=64K skip=$n count=1 status=none; zip -qrm $index/$wheel .
            echo "<a href='$wheel' data-core-metadata='true'>$wheel</a>" >$index/index.html
        done"#
    ));
}
