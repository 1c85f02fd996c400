//! Running the scripts of `inside/` in a sandbox, and reading their output within limits.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::process::Command;

use bstr::BString;

use crate::process::{IDLE_TIMEOUT, Process};
use crate::{Error, Progress, Result};

/// Printed before a script's own output, to separate it from anything that shell startup files print.
const MARKER: &str = "umbra-transfer-begins";
const MAX_SKIPPED_OUTPUT: u64 = 1 << 20;
const MAX_ENTRIES: usize = 5_000_000;
const MAX_NAME_BYTES: usize = 512 << 20;
const BUFFER: usize = 256 << 10;

/// A machine that can run commands. It needs bash, GNU tar, findutils and coreutils, and git if
/// repositories are copied back.
pub trait Sandbox: Sync {
    /// An id that is unique among all sandboxes.
    fn id(&self) -> String;

    /// The name that the user knows. Saved refs go under `refs/umbra/NAME/`.
    fn name(&self) -> String;

    /// Builds a command that runs `args` unchanged in the sandbox, in the user's home folder.
    fn command(&self, args: &[&OsStr]) -> Command;
}

/// One run of a script.
pub(crate) struct Script<'a> {
    pub(crate) source: &'static str,
    pub(crate) args: &'a [&'a OsStr],
    /// Whether to use sudo, to read files that the sandbox's user cannot.
    pub(crate) as_root: bool,
}

impl Script<'_> {
    /// Runs the script, with `write` producing its input while `read` consumes its output.
    pub(crate) fn run<W: Send, R>(
        &self,
        sandbox: &dyn Sandbox,
        write: impl FnOnce(&mut dyn Write) -> Result<W> + Send,
        read: impl FnOnce(&mut dyn BufRead) -> Result<R>,
    ) -> Result<(W, R)> {
        let source = format!("set -euo pipefail; export LC_ALL=C; echo {MARKER}\n{}", self.source);
        let sudo: &[&str] = if self.as_root { &["sudo", "-n"] } else { &[] };
        let args = [sudo, &["bash", "-c", &source, "umbra"]].concat();
        let args = args.into_iter().map(OsStr::new).chain(self.args.iter().copied());
        let mut command = sandbox.command(&Vec::from_iter(args));
        let Process { stdin, stdout, watchdog } =
            Process::spawn(&mut command, IDLE_TIMEOUT).map_err(Error::Connection)?;
        std::thread::scope(|scope| {
            let writer = scope.spawn(move || {
                let mut input = BufWriter::with_capacity(BUFFER, stdin);
                let written = write(&mut input)?;
                input.flush().map_err(Error::Connection).map(|()| written)
            });
            let mut output = BufReader::with_capacity(BUFFER, stdout);
            let response = skip_to_marker(&mut output).and_then(|()| read(&mut output));
            let is_aborted = response.as_ref().is_err_and(|it| !matches!(it, Error::Connection(_)));
            if is_aborted {
                watchdog.kill();
            } else {
                // Drain any tar padding, so that the script does not end with a broken pipe.
                let _ = io::copy(&mut output.by_ref().take(MAX_SKIPPED_OUTPUT), &mut io::sink());
            }
            drop(output);
            let (status, stderr) =
                watchdog.wait().map_err(|error| Error::Sandbox(error.to_string()))?;
            let written = writer.join().expect("the writer does not panic");
            // One failure causes others, such as a broken pipe. Report the original one.
            match (written, response) {
                (_, Err(error)) if is_aborted => Err(error),
                (Err(error), _) if !matches!(error, Error::Connection(_)) => Err(error),
                (written, response) if status.success() => Ok((written?, response?)),
                _ if stderr.is_empty() => Err(Error::Sandbox("the script was cut off".into())),
                _ => Err(Error::Sandbox(stderr)),
            }
        })
    }

    pub(crate) fn run_with_input<R>(
        &self,
        sandbox: &dyn Sandbox,
        input: &[u8],
        read: impl FnOnce(&mut dyn BufRead) -> Result<R>,
    ) -> Result<R> {
        let write = |to: &mut dyn Write| to.write_all(input).map_err(Error::Connection);
        self.run(sandbox, write, read).map(|((), response)| response)
    }
}

fn skip_to_marker(output: &mut impl BufRead) -> Result<()> {
    let mut skipped = output.take(MAX_SKIPPED_OUTPUT);
    let mut line = Vec::new();
    while !line.trim_ascii_end().ends_with(MARKER.as_bytes()) {
        line.clear();
        if skipped.read_until(b'\n', &mut line).map_err(Error::Connection)? == 0 {
            return Err(unexpected_eof());
        }
    }
    Ok(())
}

pub(crate) fn unexpected_eof() -> Error {
    Error::Connection(io::ErrorKind::UnexpectedEof.into())
}

/// Reads up to the delimiter `end`, and strips it. Returns `None` at the end of the stream.
pub(crate) fn read_field(from: &mut dyn BufRead, end: u8) -> Result<Option<Vec<u8>>> {
    /// Linux's `PATH_MAX`.
    const MAX_FIELD: u64 = 4096;
    let mut field = Vec::new();
    let length = from.take(MAX_FIELD + 1).read_until(end, &mut field).map_err(Error::Connection)?;
    match field.pop() {
        None => Ok(None),
        Some(last) if last == end => Ok(Some(field)),
        Some(_) if length as u64 > MAX_FIELD => {
            Err(Error::InvalidResponse("a path or a name that is longer than 4096 bytes"))
        }
        Some(_) => Err(unexpected_eof()),
    }
}

/// Reads a NUL-terminated field that must be present.
pub(crate) fn expect_field(from: &mut dyn BufRead) -> Result<BString> {
    read_field(from, 0)?.map(BString::from).ok_or_else(unexpected_eof)
}

/// Bounds the memory that a sandbox's list of files can take.
#[derive(Debug, Default)]
pub(crate) struct ListingBudget {
    entries: usize,
    bytes: usize,
}

impl ListingBudget {
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.entries += 1;
        self.bytes += bytes;
        if self.entries > MAX_ENTRIES || self.bytes > MAX_NAME_BYTES {
            return Err(Error::InvalidResponse("over 5 million files, or 512 MiB of file names"));
        }
        Ok(())
    }
}

/// Prefixes a relative path with `./`, so that no program mistakes it for an option.
pub(crate) fn argument(path: &Path) -> std::ffi::OsString {
    Path::new(".").join(path).into()
}

/// A reader that reports its progress.
pub(crate) struct ProgressReader<'a, R>(pub(crate) R, pub(crate) &'a dyn Progress);

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.advance(*count as u64))
    }
}
