//! Copying files to and from a sandbox, as tar over ssh. What comes back is taken to be hostile.

mod landing;
mod off_limits;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::{Context as _, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use landing::{Fingerprint, Landing};
use walkdir::WalkDir;

use crate::output;
use crate::remote::{Remote, from_home};

/// `$1` is where it goes, `$2` its name if that is a folder already, and `$3` its mode if it is a file.
const PUT: &str = r#"to=$1; [ ! -d "$to" ] || to=$to/$2
if [ -n "$3" ]; then cat >"$to" && chmod -- "$3" "$to"; else mkdir -p -- "$to" && tar -xmC "$to"; fi"#;
/// It says what it is, its mode and its size. tar exits with 1 if a file changed as it was read.
const GET: &str = r#"if [ -d "$1" ]; then
cd -- "$1" && echo "folder 0 $(du -sb . | cut -f1)" && { tar -c --hard-dereference . || [ $? = 1 ]; }
else stat -Lc 'file %a %s' -- "$1" && cat <"$1"; fi"#;

/// What each file of a folder was when it was sent.
pub(crate) type Sent = HashMap<PathBuf, Fingerprint>;

impl Remote<'_> {
    /// Copies a file or a folder to `to`, or into it if that is a folder. Links are sent as links.
    pub(crate) fn put(&self, from: &Path, to: &OsStr) -> Result<()> {
        let reading = || format!("cannot read {}", from.display());
        let found = from.metadata().with_context(reading)?;
        let entries: Vec<_> =
            WalkDir::new(from).into_iter().collect::<Result<_, _>>().with_context(reading)?;
        let bar = bar(entries.iter().filter_map(|it| Some(it.metadata().ok()?.len())).sum())?;
        let mode = if found.is_dir() {
            String::new()
        } else {
            format!("{:o}", found.permissions().mode() & 0o777)
        };
        let mut ssh = self.script(PUT, &[&from_home(to), name_of(from), mode.as_ref()])?;
        let mut input = bar.wrap_write(ssh.stdin.take().context("ssh has no input")?);
        let written = if found.is_dir() {
            pack(from, &entries, &mut input)
        } else {
            std::fs::File::open(from)
                .and_then(|mut file| std::io::copy(&mut file, &mut input))
                .map(drop)
                .with_context(reading)
        };
        drop(input);
        bar.finish_and_clear();
        finish(ssh).and(written)
    }

    /// Copies a file or a folder to `to`, or into it if that is a folder. With `sent`, only what has
    /// changed in the sandbox since is applied, deletions included.
    pub(crate) fn get(&self, from: &OsStr, to: &Path, sent: Option<Sent>) -> Result<usize> {
        let from = from_home(from);
        // The name is the one that the user typed, never one that the sandbox gives.
        let to = if to.is_dir() { to.join(name_of(Path::new(&from))) } else { to.to_owned() };
        let mut ssh = self.script(GET, &[&from])?;
        let (mut output, mut head) =
            (BufReader::new(ssh.stdout.take().context("ssh has no output")?), String::new());
        output.by_ref().take(100).read_line(&mut head)?;
        let [kind, mode, size] = head.split_whitespace().collect::<Vec<_>>()[..] else {
            drop(output);
            return finish(ssh)
                .and_then(|()| bail!("the sandbox's shell prints something when it starts"));
        };
        let (size, mode) = (size.parse().unwrap_or(0), u32::from_str_radix(mode, 8).unwrap_or(0));
        let bar = bar(size)?;
        let landed = match (kind, bar.wrap_read(output)) {
            ("folder", input) => Landing::at(&to, sent).and_then(|it| it.unpack(input)),
            (_, input) => Landing::single(&to, input, mode, size),
        };
        bar.finish_and_clear();
        let landing = landed.inspect_err(|_| drop(ssh.kill()))?;
        // A file is deleted here only if the sandbox has said in full what it has.
        finish(ssh)?;
        landing.finish()
    }

    fn script(&self, script: &str, arguments: &[&OsStr]) -> Result<Child> {
        let words = [&["sh", "-c", script, "cp"].map(OsStr::new), arguments].concat();
        let mut ssh = self.ssh(&["-T"], &words)?;
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run ssh")
    }
}

/// What each file in `folder` is now.
pub(crate) fn survey(folder: &Path) -> Result<Sent> {
    let mut sent = Sent::new();
    for entry in WalkDir::new(folder).min_depth(1) {
        let path = entry?.into_path();
        let found =
            Fingerprint::of(&path).with_context(|| format!("cannot read {}", path.display()))?;
        sent.extend(
            found.zip(path.strip_prefix(folder).ok()).map(|(found, name)| (name.to_owned(), found)),
        );
    }
    Ok(sent)
}

/// The name under which `path` goes into a folder. As for cp, `folder/.` stands for its contents.
fn name_of(path: &Path) -> &OsStr {
    let is_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.");
    path.file_name().filter(|_| !is_contents).unwrap_or(".".as_ref())
}

fn pack(folder: &Path, entries: &[walkdir::DirEntry], to: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(std::io::BufWriter::with_capacity(64 << 10, to));
    archive.follow_symlinks(false);
    archive.sparse(false);
    for entry in entries.iter().filter(|entry| entry.depth() > 0) {
        let (path, kind) = (entry.path(), entry.file_type());
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            let packed = archive.append_path_with_name(path, path.strip_prefix(folder)?);
            packed.with_context(|| format!("cannot send {}", path.display()))?;
        } else {
            output::warn(format_args!("{} is left out: it is not a file", path.display()));
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

fn finish(mut ssh: Child) -> Result<()> {
    drop(ssh.stdout.take());
    ensure!(ssh.wait()?.success(), "the copy failed in the sandbox");
    Ok(())
}

fn bar(bytes: u64) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("[{bar:30}] {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = ProgressBar::new(bytes).with_style(style.progress_chars("=> "));
    bar.enable_steady_tick(std::time::Duration::from_millis(200));
    Ok(bar)
}
