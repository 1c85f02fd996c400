//! Custom sandbox images, and the files that persist when the image changes.

use crate::harness::*;

#[test]
fn files_last_across_stop_start_and_update_and_an_update_brings_the_teams_packages() {
    let home = Home::up();
    home.sh("echo mine >file; echo edited | sudo tee /etc/motd; ! command -v tree").ok();
    home.ok("cvm stop dev");
    home.ok("cvm start dev");
    home.run("team set sandbox-packages ./evil.deb").fails(4, "not the name of a package");
    home.ok("team set sandbox-packages Tree");
    home.ok("image trust next");
    home.ok("cvm update dev --image next");
    assert_eq!(
        home.sh("cat file /etc/motd; command -v tree").ok(),
        "mine\nedited\n/usr/bin/tree\n"
    );
    assert_eq!(home.json("cvm verify dev")["image"], "next");

    home.feed("secret set token --host api.example.test", TOKEN).ok();
    home.run("cvm update gateway --image next")
        .fails(4, "lose the secrets that only gateway holds");
    home.ok("cvm update gateway --image next --yes");
    eventually("it has enrolled a new key", || {
        home.json("secret list")[0]["missing_on"][0] == "gateway"
    });
    home.ok("secret reseal").has("the image next of gateway");
    assert_eq!(home.json("secret list")[0]["missing_on"], serde_json::json!([]));
    eventually("there is a way out", || home.curl("https://api.example.test/").contains(" 403 "));
}

#[test]
fn a_team_brings_its_own_oci_image_and_is_told_what_that_lacks() {
    let home = Home::up();
    // The image is a bare system with the programs that a sandbox needs, and has no user `dev`.
    let script = r#"packages='bash base-files base-passwd bsdutils ca-certificates catatonit coreutils curl dash diffutils dtach
            grep iproute2 jq libc-bin libpam-runtime login mawk nftables openssh-server openssl passwd procps sed sudo util-linux'
        all=$(apt-cache depends --recurse --installed --important $packages | grep '^[a-z]' | sort -u)
        { dpkg -L $all 2>/dev/null || true; } | grep '^/' | grep -v '^/usr/share/\(doc\|man\|locale\)\|^/\(proc\|sys\|dev\|run\|home\)$' >list
        sudo mkdir root root/usr && sudo cp -a /etc root/ && sudo mkdir root/usr/{bin,sbin,lib,lib64} root/home
        for top in bin sbin lib lib64; do sudo ln -s usr/$top root/$top; done
        grep -vx '/\(\.\|bin\|sbin\|lib\|lib64\)' list | sudo tar c --no-recursion --ignore-failed-read -T - 2>/dev/null | sudo tar x -C root --keep-directory-symlink
        sudo ln -sf mawk root/usr/bin/awk
        sudo sed -i '/^dev:/d' root/etc/{passwd,shadow,group,gshadow}
        echo own | sudo tee root/etc/ours >/dev/null
        sudo tar c -C root . | base64"#;
    home.write(
        "layer",
        data_encoding::BASE64_MIME.decode(home.sh(script).ok().as_bytes()).unwrap(),
    );
    let images = tempfile::tempdir().unwrap();
    let layout = images.path().join("layout").display().to_string();
    let umoci =
        |line: &str| Running::start(home.program("umoci").args(line.split(' '))).finish(b"").ok();
    umoci(&format!("init --layout {layout}"));
    umoci(&format!("new --image {layout}:empty"));
    umoci(&format!("raw add-layer --image {layout}:empty --tag whole layer"));

    let home = Home::founded().with("UMBRA_CACHE", images.path().join("cache").display());
    home.ok(&format!("team set sandbox-image oci:{layout}:empty"));
    home.run("cvm launch").fails(1, "RUN apt-get install -y bash catatonit dtach");
    home.ok(&format!("team set sandbox-image oci:{layout}:whole"));
    home.ok("cvm launch");
    assert_eq!(home.sh("cat /etc/ours; sudo id -un; ! command -v docker").ok(), "own\nroot\n");
    home.curl("https://api.example.test/").refused("destination_not_allowed");
}
