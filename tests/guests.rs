//! The real images, under QEMU. These are slow, so only `scripts/test-guests` runs them.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use sha2::{Digest, Sha384};

use crate::harness::network::{Machine, Node};
use crate::harness::origin::Origin;
use crate::harness::*;

const SMALL: &str = "--memory 1G --disk 1G";
const URL: &str = "https://api.example.test/";

/// Builds the CVM image from the lock file as edited by `change`. Returns the image's id and folder.
fn built(change: fn(String) -> String) -> (String, PathBuf) {
    let home = Home::new();
    home.write("lock", change(umbra_images::Lock::default().to_string()));
    let image = home.json("image build cvm --lock lock");
    (image["id"].as_str().unwrap().into(), image["path"].as_str().unwrap().into())
}

fn in_software(home: Home) -> Home {
    home.ok("provider configure qemu accelerator=software");
    home
}

/// The folder of a CVM's guest.
fn guest(holder: &Home, cvm: &Value) -> PathBuf {
    let id = &cvm["id"].as_str().unwrap()[..12];
    let homes = holder.config().home.local_cvms();
    homes.into_iter().find(|home| home.file_name().unwrap().to_str().unwrap().contains(id)).unwrap()
}

fn pid(guest: &Path) -> i32 {
    fs::read_to_string(guest.join("qemu.pid")).unwrap().trim().parse().unwrap()
}

fn power_off(guest: &Path) {
    let pid = pid(guest);
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
    eventually("it is off", || !is_alive(pid));
}

/// Exchanges `bytes` with those at `offset` of the file.
fn exchange(path: &Path, offset: u64, bytes: &mut [u8]) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let new = bytes.to_vec();
    file.read_exact_at(bytes, offset).unwrap();
    file.write_all_at(&new, offset).unwrap();
}

fn start_of(path: &Path, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    File::open(path).unwrap().take(length).read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn the_images_boot_enrol_unlock_serve_the_main_job_and_refuse_what_the_host_has_changed() {
    let (image, _) = built(|lock| lock);
    let switch = Machine::switch();
    let laptop = switch.plug(2);
    let origin = switch.serve(Origin::start);
    let home = in_software(laptop.home());
    home.ok("init acme --name alice --attestation emulated");
    home.ok(&format!("image trust {image}"));
    home.ok(&format!("cvm launch --role gateway --provider qemu {SMALL}"));
    home.ok(&format!("cvm launch --provider qemu {SMALL}"));
    home.attach("work", &format!("{ALLOW}{INJECT}\n{}", origin.listed_as(HOST)));
    home.set_token(&origin, TOKEN);
    home.curl(URL).has("hello");
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    home.curl("https://other.example.test/").refused("destination_not_allowed");
    home.sh("uname -r; sudo id -u; codex --version; sudo docker info; yes a-plain-marker | head -c 9M >file || sync").ok().has("cloud");

    // A device that joins later is given the key by the node.
    let second = laptop.home();
    second.feed("join -", home.ok("invite --device")).ok();
    eventually("it keeps both keys", || {
        column(&second.json("audit events --action cvm.keep"), "target").len() == 2
    });
    let dev = guest(&home, &home.cvm("dev"));
    let gateway = guest(&home, &home.cvm("gateway"));
    let disk = dev.join("state.raw");
    let process = pid(&dev);
    second.ok("cvm stop dev");
    eventually("the guest obeys its record", || !is_alive(process));
    for secret in ["a-plain-marker", "umbra-key-1", "lost+found", "BEGIN PRIVATE KEY"] {
        assert_eq!(
            Command::new("grep").arg("-qaF").arg(secret).arg(&disk).status().unwrap().code(),
            Some(1)
        );
    }
    fs::read_to_string(dev.join("console.log")).unwrap().has("locked").lacks("login");

    // The guest stays locked, so each attempt reads the disk as the host has just altered it.
    let others = start_of(&gateway.join("state.raw"), 256 << 20);
    for (offset, mut bytes, why) in [
        (0, others[..4096].to_vec(), "swapped the disk or changed its header"),
        (0, vec![0; 4096], "its disk is blank"),
        (4096, others[4096..].to_vec(), "does not authenticate"),
    ] {
        exchange(&disk, offset, &mut bytes);
        home.run("cvm start dev").fails(2, why);
        assert_eq!(home.cvm("dev")["state"], "locked");
        exchange(&disk, offset, &mut bytes);
    }
    second.ok("cvm start dev");
    home.sh("grep -c a-plain-marker file").ok().has("629145");

    home.ok("cvm update dev --disk 4G");
    home.sh("fallocate -l 3500M big; rm big").ok();
    fs::read_to_string(dev.join("console.log")).unwrap().has("locked").lacks("cannot grow");
    let (next, _) = built(|lock| {
        lock.replace(
            "_amd64.deb sandbox,tools\ndeb binutils ",
            "_amd64.deb dev,gateway,sandbox,tools\ndeb binutils ",
        )
    });
    assert_ne!(next, image);
    home.ok(&format!("image roll {next} --yes"));
    home.sh(&format!("test -s file; curl -fsS {URL}")).ok().has("hello");
    assert!(origin.last().header("authorization").unwrap().contains(TOKEN));
    assert_eq!(column(&home.json("provider list"), "wanted"), ["true"; 2]);

    let process = pid(&dev);
    second.run("cvm terminate dev --yes").warns("umbra provider prune");
    eventually("the guest obeys its record", || !is_alive(process));
    home.ok("doctor").has("is left of a terminated CVM");
    assert_eq!(home.json("provider prune --yes")["deleted"], 1);
    assert!(!dev.exists());
}

#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn qemu_passes_the_test_of_providers() {
    built(|lock| lock);
    let machine = Machine::new();
    let home = in_software(machine.home());
    crate::clouds::assert_passed(&home, "qemu", home.run(&format!("provider test qemu {SMALL}")))
        .has("unlocked by this device");
    assert_eq!(machine.sh("ss -Hltn"), "");
}

#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn a_host_runs_guests_that_it_cannot_read_and_a_gateway_unlocks_another_with_nobody_online() {
    let (image, _) = built(|lock| lock);
    let switch = Machine::switch();
    let [laptop, machine] = [2, 3].map(|host| switch.plug(host));
    let alice = laptop.home();
    let server = in_software(machine.home());
    let _host = alice.found_with_host(&server, "/ip4/192.0.2.3/tcp/4000");
    alice.ok(&format!("image trust {image}"));
    alice.ok("profile create confidential-name");
    for cvm in ["one --role gateway", "two --role gateway", "dev --profile confidential-name"] {
        alice.ok(&format!("cvm launch {cvm} --on build --image {image} {SMALL}"));
    }
    alice.sh("echo kept >file; sync").ok();
    let grep =
        Command::new("grep").args(["-rqaF", "confidential-name"]).arg(server.path()).status();
    assert_eq!(grep.unwrap().code(), Some(1));

    for (cvm, state) in [("one", "running"), ("dev", "locked")] {
        power_off(&guest(&server, &alice.cvm(cvm)));
        assert!((0..100).any(|_| alice.cvm(cvm)["state"] == state), "{cvm} is never {state}");
    }
    alice.sh("cat file").ok().has("kept");
    alice.ok("cvm terminate dev --yes");
    assert_eq!(server.config().home.local_cvms().len(), 2);
}

#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn a_root_with_one_changed_block_does_not_come_up() {
    let (image, folder) = built(|lock| lock);
    let machine = Machine::new();
    let home = in_software(machine.home());
    let copy = home.file("cache/images").join(&image);
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    assert!(Command::new("cp").arg("-r").arg(folder).arg(&copy).status().unwrap().success());
    let cache = home.file("cache");
    let home = home.with("UMBRA_CACHE", cache.display());
    let disk = copy.join("gateway.raw");
    // The changed byte is in a comment of the init script, so only dm-verity can notice it.
    let offset = memchr::memmem::find(&start_of(&disk, 1 << 30), b"Nothing reads the console")
        .unwrap() as u64;
    let mut byte = *b"n";
    exchange(&disk, offset, &mut byte);
    home.ok("init acme --name alice --attestation emulated");
    home.ok(&format!("image trust {image}"));
    home.run(&format!("cvm launch --role gateway --provider qemu {SMALL}"))
        .fails(1, "dm-verity device corrupted");
    exchange(&disk, offset, &mut byte);
    home.ok("cvm start gateway");
}

#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn dstacks_container_runs_a_sandbox_with_its_limits_at_the_root_of_a_cgroup_v2_namespace() {
    // Docker's and buildah's paths cannot have the commas that a home's has.
    let folder = tempfile::TempDir::new().unwrap();
    let dockerfile = Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging/dstack/Dockerfile");
    let mut build = Command::new("sh");
    build.args([
        "-c",
        include_str!("scripts/build-docker-guest.sh"),
        "sh",
        env!("CARGO_BIN_EXE_umbra"),
    ]);
    build.arg(dockerfile);
    assert!(build.current_dir(&folder).status().unwrap().success());

    let switch = Machine::switch();
    let laptop = switch.plug(2);
    let origin = switch.serve(Origin::start);
    let home = laptop.home();
    home.ok("init acme --name alice --attestation emulated");
    let _gateway =
        Node::launch(&home, &laptop, "gateway --role gateway", "--listen /ip4/192.0.2.2/tcp/4000");
    let ticket = home.ok("cvm launch --provider manual --memory 512M --disk 1G");
    fs::write(
        folder.path().join("ticket"),
        format!("# announce /ip4/192.0.2.2/tcp/4001\n{ticket}"),
    )
    .unwrap();
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(
        "-nodefaults -display none -serial stdio -no-reboot -machine q35 -cpu max -smp 2 -m 2G -kernel kernel -initrd initrd
        -drive if=virtio,format=raw,file=root.raw -drive if=virtio,format=raw,file=cache.raw -fw_cfg opt/ticket,file=ticket
        -nic user,model=virtio-net-pci,hostfwd=tcp:192.0.2.2:4001-:4001"
            .split_whitespace(),
    );
    qemu.args([
        "-append",
        "root=/dev/vda rw init=/init console=ttyS0 quiet panic=-1 net.ifnames=0",
    ]);
    qemu.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut guest = laptop.inside(|| Running::start(&mut qemu));
    guest.expect("listening on ");

    home.ok("cvm start dev --address /ip4/192.0.2.2/tcp/4001");

    home.attach("work", &format!("{ALLOW}\n{}", origin.listed_as(HOST)));
    home.curl(URL).has("hello");
    home.sh("sudo id -u; head -c 100M /dev/zero | tail | wc -c").ok().has("0\n104857600");
    assert_ne!(home.sh("head -c 700M /dev/zero | tail >/dev/null").code, Some(0));
}

/// The firmware, the stub and Linux make the same events for a TPM as for a trust domain.
#[test]
#[ignore = "slow: scripts/test-guests runs it"]
fn the_expected_registers_are_what_a_boot_measures_into_a_tpm() {
    let (_, folder) = built(|lock| lock);
    let home = Home::new();
    let expected: Value =
        serde_json::from_slice(&fs::read(folder.join("measurements.json")).unwrap()).unwrap();
    for role in ["dev", "gateway"] {
        let mut boot = home.program("unshare");
        boot.args(["--net", "sh", "-ec", include_str!("scripts/boot-with-tpm.sh"), "sh", role])
            .arg(&folder);
        let log = Running::start(&mut boot).finish(b"").ok();
        let commands = log.split("SWTPM_IO_Read: length").map(|it| {
            let bytes = it.split("SWTPM_IO_Write").next().unwrap().split_whitespace().skip(1);
            bytes.map_while(|byte| u8::from_str_radix(byte, 16).ok()).collect::<Vec<u8>>()
        });
        // TPM2_PCR_Extend, whose digests follow its session: SHA-1, SHA-256 and then SHA-384.
        let events: Vec<(u8, Vec<u8>)> = (commands
            .filter(|it| it.get(6..10) == Some(&[0, 0, 1, 0x82])))
        .map(|it| (it[13], it[31 + 22 + 34 + 2..][..48].to_vec()))
        .collect();
        let replay = |pcrs: &[u8]| {
            // A TPM gets a separator in each register, and a trust domain one in RTMR1.
            let is_wanted = |(pcr, digest): &&(u8, Vec<u8>)| {
                pcrs.contains(pcr) && (*pcr == 4 || digest[..] != Sha384::digest([0; 4])[..])
            };
            let extend = |register: Vec<u8>, (_, digest): &(u8, Vec<u8>)| {
                Sha384::digest([&register[..], digest].concat()).to_vec()
            };
            data_encoding::HEXLOWER
                .encode(&events.iter().filter(is_wanted).fold(vec![0; 48], extend))
        };
        let expected = &expected["expected"]["roles"][role];
        assert_eq!(column(expected, "rtmr1"), [replay(&[2, 3, 4, 5, 6]), replay(&[2, 3, 4, 5, 6])]);
        assert_eq!(
            column(expected, "rtmr2"),
            [replay(&[8, 9, 11, 12, 13]), replay(&[8, 11, 12, 13])]
        );
    }
}
