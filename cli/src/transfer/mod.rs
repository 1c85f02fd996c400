//! Copying files to and from a sandbox, as tar over ssh. What comes back is taken to be hostile.

mod git;
mod history;
mod landing;
mod off_limits;
mod survey;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context as _, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use landing::Landing;
pub(crate) use survey::{Sent, survey};
use walkdir::WalkDir;

use crate::output;
use crate::remote::{Remote, from_home};

/// `$1` is where it goes, `$2` its name if that is a folder already, and `$3` its mode if it is a file.
const PUT: &str = r#"to=$1; [ ! -d "$to" ] || to=$to/$2
if [ -n "$3" ]; then cat >"$to" && chmod -- "$3" "$to"; else mkdir -p -- "$to" && tar -xmC "$to"; fi"#;
/// It says what it is, its mode and its size. tar exits with 1 if a file changed as it was read.
const GET: &str = r#"if [ -d "$1" ]; then
cd -- "$1" && echo "folder 0 $(du -sb --exclude=.git . | cut -f1)" && { tar -c --hard-dereference --exclude='.git/*' . || [ $? = 1 ]; }
else stat -Lc 'file %a %s' -- "$1" && cat <"$1"; fi"#;
/// It says which branch a repository is on, and then come its commits.
const BUNDLE: &str = r#"cd -- "$1" && git rev-parse 2>/dev/null || exec echo broken
set -- $(git rev-parse -q --verify HEAD >/dev/null 2>&1 && echo HEAD)
[ -n "$1$(git for-each-ref --count=1 refs/heads 2>/dev/null)" ] || exec echo none
{ git symbolic-ref -q HEAD || echo HEAD; } && git bundle create -q - --branches "$@""#;

impl Remote<'_> {
    /// Copies a file or a folder to `to`, or into it if that is a folder. Links are sent as links.
    pub(crate) fn put(&self, from: &Path, to: &OsStr) -> Result<()> {
        let reading = || format!("cannot read {}", from.display());
        let found = from.metadata().with_context(reading)?;
        if from.join(".git").is_file() {
            output::warn(format_args!(
                "{} is a worktree or a submodule, so its history stays here",
                from.display()
            ));
        }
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
    pub(crate) fn get(&self, from: &OsStr, typed: &Path, sent: Option<Sent>) -> Result<usize> {
        let from = from_home(from);
        // The name is the one that the user typed, never one that the sandbox gives.
        let to =
            if typed.is_dir() { typed.join(name_of(Path::new(&from))) } else { typed.to_owned() };
        // An earlier copy may have put it there.
        let is_linked = typed.is_dir()
            && !to.as_os_str().as_encoded_bytes().ends_with(b"/.")
            && to.is_symlink();
        ensure!(
            !is_linked,
            "{} is a link; name it as the destination if it is meant",
            to.display()
        );
        let landed = self.receive(GET, &from, |head, mut input| {
            let [kind, mode, size] = head.split_whitespace().collect::<Vec<_>>()[..] else {
                bail!("the sandbox's shell prints something when it starts");
            };
            let bar = bar(size.parse().unwrap_or(0))?;
            let (mut input, mode) =
                (bar.wrap_read(&mut input), u32::from_str_radix(mode, 8).unwrap_or(0));
            let folder =
                to.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
            let landed = match kind {
                "folder" => {
                    Landing::at(&to, sent)?.unpack(input).map(|it| Landed::Folder(Box::new(it)))
                }
                _ if to.metadata().is_ok_and(|found| !found.is_file()) => {
                    let mut device = std::fs::OpenOptions::new().write(true).open(&to)?;
                    Ok(std::io::copy(&mut input, &mut device).map(|_| Landed::Streamed)?)
                }
                _ if !folder.is_dir() => bail!("there is no folder {}", folder.display()),
                _ => landing::draft(folder, input, mode).map(Landed::File),
            };
            landed.with_context(|| format!("cannot write {}", to.display()))
        })?;
        // A file is replaced or deleted here only if the sandbox has said in full what it has.
        let (changed, repositories) = match landed {
            Landed::Streamed => return Ok(1),
            Landed::File(draft) => {
                return Ok(draft.persist(&to).map(|()| 1).map_err(|failed| failed.error)?);
            }
            Landed::Folder(landing) => landing.finish()?,
        };
        for top in repositories {
            let take = |head: &str, input: &mut dyn Read| {
                Ok((head.trim().to_owned(), landing::draft(&to.canonicalize()?, input, 0o600)?))
            };
            match self.receive(BUNDLE, Path::new(&from).join(&top).as_ref(), take)? {
                (head, _) if head == "none" => {}
                (head, _) if head == "broken" => output::warn(format_args!(
                    "git cannot read {} in the sandbox, so no commit comes from it",
                    top.join(".git").display()
                )),
                (head, bundle) => history::take(&to.join(top), &bundle, &head)?,
            }
        }
        Ok(changed)
    }

    /// Runs a script, and gives its first line and the rest of its output to `take`.
    fn receive<T>(
        &self,
        script: &str,
        argument: &OsStr,
        take: impl FnOnce(&str, &mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let (mut ssh, mut head) = (self.script(script, &[argument])?, String::new());
        let mut output = BufReader::new(ssh.stdout.take().context("ssh has no output")?);
        if output.by_ref().take(1000).read_line(&mut head)? == 0 {
            return finish(ssh).and_then(|()| bail!("the sandbox has sent nothing"));
        }
        let taken = take(&head, &mut output).inspect_err(|_| drop(ssh.kill()))?;
        drop(output);
        finish(ssh).map(|()| taken)
    }

    fn script(&self, script: &str, arguments: &[&OsStr]) -> Result<Child> {
        let words = [&["sh", "-c", script, "cp"].map(OsStr::new), arguments].concat();
        let mut ssh = self.ssh(&["-T"], &words)?;
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run ssh")
    }
}

/// What has come, before the sandbox has said that it is all.
enum Landed {
    Folder(Box<Landing>),
    File(tempfile::TempPath),
    Streamed,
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
    let bar = ProgressBar::new(bytes)
        .with_style(style.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(std::time::Duration::from_millis(200));
    Ok(bar)
}
