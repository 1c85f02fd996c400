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

#[test]
fn the_image_is_debian_13_with_current_tools_that_build_native_addons_offline() {
    let home = Home::up();
    let versions = ". /etc/os-release; echo $ID $VERSION_ID; node --version; docker compose version --short
        for tool in uv gh git-lfs rg vi nano python corepack zip devcontainer claude codex; do $tool --version </dev/null >/dev/null; done
        tmux -V; docker buildx version";
    home.sh(&format!("set -e; {versions}"))
        .ok()
        .has("debian 13\nv26.")
        .has("\n5.")
        .lacks("unknown");
    home.sh("pip install -q --force-reinstall --no-index /usr/share/python-wheels/pip-*.whl; corepack enable").ok();
    let addon = r#"echo '{"targets": [{"target_name": "a", "sources": ["a.c"]}]}' >binding.gyp
        echo '{"name": "a", "version": "1.0.0"}' >package.json
        printf '#include <node_api.h>\n#include <uv.h>\nNAPI_MODULE_INIT() { napi_value v; napi_create_int32(env, 42, &v); return v; }' >a.c
        npm install --no-audit >&2 && node -p "require('./build/Release/a')""#;
    assert_eq!(home.sh(addon).ok(), "42\n");
}

#[test]
fn a_sandbox_moves_to_another_release_unless_it_has_installed_packages_of_its_own() {
    let home = Home::up();
    // An image of another release: the current one's files, but for the one that names the release.
    let note = files_in(&home.path()).into_iter().find(|it| it.ends_with("sandbox/image")).unwrap();
    let noted = || std::fs::read_to_string(&note).unwrap().split_once(' ').unwrap().1.to_owned();
    let current = noted();
    let images = home.config().cache.join("images");
    let former = tempfile::Builder::new().prefix("sandbox-").tempdir_in(&images).unwrap();
    let former_id = former.path().file_name().unwrap().to_str().unwrap();
    let copy = format!(
        "cp -al {}/. {1} && sed -i /^VERSION_ID=/s/13/12/ {1}/usr/lib/os-release",
        images.join(&current).display(),
        former.path().display()
    );
    home.laptop(&copy).ok();
    let start_on_former = || {
        home.ok("cvm stop dev");
        let text = std::fs::read_to_string(&note).unwrap();
        std::fs::write(&note, text.replace(&current, former_id)).unwrap();
        home.ok("cvm start dev");
        home.sh("grep VERSION_ID /etc/os-release").ok().has("12");
    };

    start_on_former();
    home.sh("echo mine >file").ok();
    home.ok("cvm update dev --cpus 1");
    assert_eq!(noted(), current);

    start_on_former();
    home.sh("sudo dpkg --purge nano").ok();
    home.run("cvm update dev --cpus 2").warns("keeps its image");
    home.sh("cat file; grep VERSION_ID /etc/os-release").ok().has("mine").has("12");
    home.ok("cvm stop dev");
}

#[test]
fn a_fuse_file_system_mounts_and_one_that_waits_for_itself_does_not_keep_the_sandbox_from_stopping()
{
    let home = Home::up();
    home.ok("profile create packages --template apt");
    home.ok("cvm attach dev --profile packages --wait");
    home.sh("sudo apt-get install -y --no-install-recommends bindfs").ok();
    let mount = "mkdir real view; echo through >real/file; bindfs --no-allow-other real view; cat view/file";
    assert_eq!(home.sh(mount).ok(), "through\n");
    home.sh("! sudo mknod /dev/disk b 254 0").ok();

    // It reads each request and answers none but the first. Its other thread then waits for an answer.
    let stuck = r#"import ctypes, os, struct, threading
fuse = os.open('/dev/fuse', os.O_RDWR)
assert ctypes.CDLL(None).mount(b'a', b'/mnt', b'fuse', 0, b'fd=%d,rootmode=40000,user_id=0,group_id=0' % fuse) == 0
os.write(fuse, struct.pack('Ii', 80, 0) + os.read(fuse, 1 << 21)[8:16] + struct.pack('II56x', 7, 31))
threading.Thread(target=os.stat, args=['/mnt/a']).start()
os.read(fuse, 1 << 21)
print('waiting', flush=True)"#;
    home.feed("ssh -- tee stuck.py", stuck).ok();
    home.sh("sudo setsid python3 stuck.py >said 2>&1 & until grep -s . said; do sleep 0.1; done")
        .ok()
        .has("waiting");
    let sandbox = home.sandbox_pid();
    home.ok("cvm stop dev");
    assert!(!is_alive(sandbox));
}
