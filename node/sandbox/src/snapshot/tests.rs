//! Snapshots of real folders. Like a node, these tests need root to give files their owners.

use std::process::Command;

use serde_bytes::ByteBuf;

use super::entry::Kind;
use super::*;

const OTHER_IDS: IdRange = IdRange { first: IdRange::PROBE.first + IdRange::COUNT };

/// One of each kind of entry and of metadata.
const FILES: &str = r#"mkdir -p upper/etc/empty upper/opaque docker/volumes; cd upper
    echo one >etc/a; ln etc/a ../docker/a; ln -s /etc/passwd link; mkfifo -m 640 pipe; mknod -m 0 gone c 0 0
    printf 'x%.0s' {1..9000} >$'odd\n\xff name'; cp /bin/true setuid
    truncate -s 1T sparse; echo middle | dd of=sparse bs=1M seek=77 conv=notrunc status=none
    chown -hR $FIRST:$((FIRST + 50)) . ../docker; chmod 4755 setuid; chmod 1777 etc; touch -d 2001-02-03 etc/a etc
    python3 -c 'import os; os.setxattr("opaque", "trusted.overlay.opaque", b"y"); os.setxattr("setuid", "user.a", b"b")'"#;
const DESCRIBE: &str = r#"find upper docker -printf '%p %y %m %n %T@ %l %U %G\0' | sort -z |
        awk -v RS='\0' -v first=$FIRST '{ $NF -= first; $(NF - 1) -= first; print }'
    cd upper; cat etc/a odd* | cksum; stat -c '%s %b' sparse; dd if=sparse bs=1M skip=77 count=1 status=none | cksum
    python3 -c 'import os; print(os.getxattr("opaque", "trusted.overlay.opaque"), os.getxattr("setuid", "user.a"))'"#;

struct TestDisk {
    folder: tempfile::TempDir,
    snapshots: Snapshots,
}

impl TestDisk {
    fn new(ids: IdRange, limit: Option<u64>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let storage = Disk::Folder { path: folder.path().into(), limit };
        Self { snapshots: Snapshots { disk: storage.open().unwrap(), ids, storage }, folder }
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-ec", script]).env("FIRST", self.snapshots.ids.first.to_string());
        let output = bash.env("LC_ALL", "C").current_dir(self.folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Waits for the next clock tick first, so that no file is too new to be reused later.
    fn take(&self, name: &str) -> Result<Snapshot, SandboxError> {
        let start = clock_gettime(ClockId::Realtime);
        while clock_gettime(ClockId::RealtimeCoarse) <= start {
            std::thread::yield_now();
        }
        self.snapshots.take(&name.parse().unwrap(), 0, || Some(()))
    }

    fn restore(&self, name: &str) {
        self.snapshots.restore(&name.parse().unwrap()).unwrap();
        finish_restore(self.folder.path()).unwrap();
    }

    fn stored_kib(&self) -> u64 {
        self.sh("du -k snapshots/data | cut -f 1").trim().parse().unwrap()
    }
}

#[test]
fn every_kind_of_file_comes_back_here_and_in_a_sandbox_with_other_ids() {
    let disk = TestDisk::new(IdRange::PROBE, None);
    disk.sh(FILES);
    let before = disk.sh(DESCRIBE);
    disk.take("a").unwrap();
    disk.sh("rm -r upper/* docker/*; touch upper/new");
    disk.restore("a");
    assert_eq!(disk.sh(DESCRIBE), before);

    let mut exported = Vec::new();
    disk.snapshots.export(&"a".parse().unwrap(), &mut exported).unwrap();
    let other = TestDisk::new(OTHER_IDS, None);
    other.snapshots.import(&exported[..exported.len() - 1]).unwrap_err();
    assert_eq!(other.sh("ls . snapshots"), ".:\nsnapshots\n\nsnapshots:\nlist\n");
    other.snapshots.import(exported.as_slice()).unwrap();
    finish_restore(other.folder.path()).unwrap();
    assert_eq!(other.sh(DESCRIBE), before);
}

#[test]
fn only_what_has_changed_is_copied_and_deleting_frees_what_no_other_snapshot_has() {
    let disk = TestDisk::new(IdRange::PROBE, None);
    disk.sh("mkdir upper docker; for name in a b; do head -c 1M /dev/urandom >upper/$name; done");
    assert_eq!(disk.take("first").unwrap().copied, 2 << 20);
    disk.sh("touch upper/b");
    assert_eq!(disk.take("same").unwrap().copied, 0);
    // Only the last bytes change. The size and the modification time stay the same.
    disk.sh("touch -r upper/a time; truncate -s -8 upper/a; echo changed >>upper/a; touch -r time upper/a");
    let contents = disk.sh("cksum upper/*");
    assert_eq!(disk.take("second").unwrap().copied, 1 << 20);
    disk.restore("first");
    assert_eq!(disk.take("same").unwrap().copied, 0);
    assert_eq!(disk.stored_kib() >> 10, 3);
    for name in ["first", "same"] {
        disk.snapshots.delete(&name.parse().unwrap()).unwrap();
    }
    assert_eq!(disk.stored_kib() >> 10, 2);
    assert_eq!(disk.take("third").unwrap().copied, 1 << 20);
    disk.restore("second");
    assert_eq!(disk.sh("cksum upper/*"), contents);
}

#[test]
fn a_change_just_before_the_pause_is_in_the_snapshot() {
    let disk = TestDisk::new(IdRange::PROBE, None);
    disk.sh("mkdir upper docker; echo old >upper/a; echo old >upper/b");
    let pause = || Some(disk.sh("echo new >upper/a; mv upper/b docker/b"));
    disk.snapshots.take(&"a".parse().unwrap(), 0, pause).unwrap();
    disk.sh("rm upper/a");
    disk.restore("a");
    assert_eq!(disk.sh("grep -r . upper docker"), "upper/a:new\ndocker/b:old\n");
}

#[test]
fn a_snapshot_past_the_disks_limit_or_the_depth_limit_is_refused_and_leaves_nothing() {
    let disk = TestDisk::new(IdRange::PROBE, Some(64 << 20));
    disk.sh("mkdir upper docker; head -c 40M /dev/zero >upper/a");
    assert!(matches!(disk.take("a"), Err(SandboxError::NoRoom(_))));
    assert_eq!((disk.snapshots.list().unwrap().len(), disk.stored_kib()), (0, 0));

    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    disk.sh("rm upper/a; mkdir -p upper/$(printf 'd/%.0s' {1..2000})");
    disk.take("a").unwrap();
    disk.sh("mkdir upper/$(printf 'd/%.0s' {1..2001})");
    assert!(disk.take("b").unwrap_err().to_string().contains("2,000 deep"));
    disk.sh("rm -r upper");
}

#[test]
fn an_import_cannot_write_or_point_outside_the_sandboxs_files() {
    let outside = tempfile::tempdir().unwrap();
    let entry = |depth, name: &str, kind| Entry {
        depth,
        name: ByteBuf::from(name),
        kind,
        mode: 0o4755,
        user: 0,
        group: 0,
        modified: (0, 0),
        attributes: vec![("trusted.other".into(), ByteBuf::from("a"))],
    };
    let file = || Kind::File { size: 0, extents: Vec::new(), link: None };
    let link = || Kind::Symlink(ByteBuf::from(outside.path().as_os_str().as_bytes()));
    let upper = || entry(0, "upper", Kind::Folder);
    let disk = TestDisk::new(IdRange::PROBE, None);
    let import = |entries: &[Entry]| {
        let mut stream = HEADER.to_vec();
        entries.iter().for_each(|entry| entry.write(&mut stream).unwrap());
        Entry::write_end(&mut stream).unwrap();
        disk.snapshots.import(stream.as_slice())
    };
    for entries in [
        vec![entry(0, "upper", link())],
        vec![entry(0, "snapshots", Kind::Folder)],
        vec![upper(), entry(1, "a", link()), entry(2, "b", file())],
        vec![upper(), entry(1, "a", link()), entry(1, "a/b", file())],
        vec![upper(), entry(1, "a", link()), entry(1, "a", Kind::Folder), entry(2, "b", file())],
        vec![upper(), entry(1, "..", Kind::Folder), entry(2, "b", file())],
        vec![upper(), entry(1, "a", Kind::HardLink(1))],
    ] {
        assert!(import(&entries).is_err(), "{entries:?}");
    }
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    import(&[upper(), entry(1, "a", link()), entry(1, "b", file())]).unwrap();
    let describe = "stat -c %u restored/upper/b; python3 -c 'import os; print(os.listxattr(\"restored/upper/b\"))'";
    assert_eq!(disk.sh(describe), format!("{}\n[]\n", IdRange::PROBE.first));
}
