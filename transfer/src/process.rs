//! Child processes with an idle timeout. A sandbox can stall its own scripts, and can send objects that keep
//! the local git busy for ever.

use std::io::{self, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bstr::ByteSlice;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// git prints nothing while it packs or indexes, which takes minutes in the largest repositories.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MAX_STDERR: u64 = 2000;

pub(crate) struct Process {
    pub(crate) stdin: Watched<ChildStdin>,
    pub(crate) stdout: Watched<ChildStdout>,
    pub(crate) watchdog: Watchdog,
}

pub(crate) struct Watchdog {
    child: Child,
    /// Dropping this stops `timer`, which returns whether it killed the child.
    running: Sender<()>,
    timer: JoinHandle<bool>,
    stderr: JoinHandle<String>,
}

/// A pipe on which each read or write counts as progress.
pub(crate) struct Watched<T> {
    pipe: T,
    has_progressed: Arc<AtomicBool>,
}

impl Process {
    /// Starts `command`, and kills it after the first whole `timeout` without progress on stdin or stdout.
    pub(crate) fn spawn(command: &mut Command, timeout: Duration) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let stdin = child.stdin.take().expect("stdin is piped");
        let stdout = child.stdout.take().expect("stdout is piped");
        let stderr = child.stderr.take().expect("stderr is piped");
        let has_progressed = Arc::new(AtomicBool::new(false));
        let stdin = Watched { pipe: stdin, has_progressed: has_progressed.clone() };
        let stdout = Watched { pipe: stdout, has_progressed: has_progressed.clone() };
        let pid = Pid::from_child(&child);
        let (running, stopped) = channel();
        let timer = thread::spawn(move || {
            while stopped.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                if !has_progressed.swap(false, Ordering::Relaxed) {
                    return kill_process(pid, Signal::KILL).is_ok();
                }
            }
            false
        });
        let stderr = thread::spawn(move || read_stderr(stderr));
        Ok(Self { stdin, stdout, watchdog: Watchdog { child, running, timer, stderr } })
    }
}

impl Watchdog {
    pub(crate) fn kill(&self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::KILL);
    }

    /// Waits for the child to exit, and returns its status and the start of its stderr.
    pub(crate) fn wait(mut self) -> io::Result<(ExitStatus, String)> {
        // The child is reaped only after the timer has stopped, so the timer cannot kill a reused pid.
        let pid = Pid::from_child(&self.child);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options))?;
        drop(self.running);
        let was_killed = self.timer.join().expect("the timer does not panic");
        let status = self.child.wait()?;
        if was_killed {
            return Err(io::Error::other("the process stopped making progress"));
        }
        Ok((status, self.stderr.join().expect("the reader does not panic")))
    }
}

/// Keeps the start of the stream, and discards the rest so that the child never blocks on it.
fn read_stderr(mut stream: impl Read) -> String {
    let mut start = Vec::new();
    let _ = stream.by_ref().take(MAX_STDERR).read_to_end(&mut start);
    let _ = io::copy(&mut stream, &mut io::sink());
    start.trim_ascii().to_str_lossy().into_owned()
}

impl<T: Read> Read for Watched<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.pipe.read(buffer).inspect(|_| self.has_progressed.store(true, Ordering::Relaxed))
    }
}

impl<T: Write> Write for Watched<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pipe.write(bytes).inspect(|_| self.has_progressed.store(true, Ordering::Relaxed))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.pipe.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_program_is_killed_and_one_that_ends_in_time_is_not() {
        let run = |seconds, timeout| {
            Process::spawn(Command::new("sleep").arg(seconds), timeout).unwrap().watchdog.wait()
        };
        run("600", Duration::from_millis(10)).unwrap_err();
        assert!(run("0", IDLE_TIMEOUT).unwrap().0.success());
    }
}
