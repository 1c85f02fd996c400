//! Ending a program that has stopped making progress. A sandbox can stall its own scripts, and can send
//! objects that keep git busy for ever.

use std::io::{self, Read, Write};
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// git says nothing while it packs or indexes, which for the largest repositories takes minutes.
pub(crate) const SILENCE: Duration = Duration::from_secs(15 * 60);

pub(crate) struct Watchdog {
    child: Child,
    has_progressed: Arc<AtomicBool>,
    /// Dropping it ends the thread, which says whether it has killed the program.
    running: Sender<()>,
    thread: JoinHandle<bool>,
}

/// One of the program's pipes. Each read or write counts as progress.
pub(crate) struct Watched<T> {
    pipe: T,
    has_progressed: Arc<AtomicBool>,
}

impl Watchdog {
    /// Kills `child` after the first whole `period` in which none of its watched pipes is used.
    pub(crate) fn start(child: Child, period: Duration) -> Self {
        let process = Pid::from_child(&child);
        let has_progressed = Arc::new(AtomicBool::new(false));
        let progress = has_progressed.clone();
        let (running, ended) = channel();
        let thread = std::thread::spawn(move || {
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                if !progress.swap(false, Ordering::Relaxed) {
                    return kill_process(process, Signal::KILL).is_ok();
                }
            }
            false
        });
        Self { child, has_progressed, running, thread }
    }

    pub(crate) fn watch<T>(&self, pipe: T) -> Watched<T> {
        Watched { pipe, has_progressed: self.has_progressed.clone() }
    }

    pub(crate) fn kill(&self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::KILL);
    }

    pub(crate) fn wait(mut self) -> io::Result<ExitStatus> {
        // The process is not reaped until the thread has ended, so that its id cannot be another's.
        let process = Pid::from_child(&self.child);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(process), options))?;
        drop(self.running);
        let was_killed = self.thread.join().expect("the thread does not panic");
        let status = self.child.wait()?;
        if was_killed {
            Err(io::Error::other("it had stopped making progress"))
        } else {
            Ok(status)
        }
    }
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
    use std::process::Command;

    use super::*;

    #[test]
    fn a_silent_program_is_killed_and_one_that_ends_in_time_is_not() {
        let run = |seconds, period| {
            Watchdog::start(Command::new("sleep").arg(seconds).spawn().unwrap(), period).wait()
        };
        run("600", Duration::from_millis(10)).unwrap_err();
        assert!(run("0", SILENCE).unwrap().success());
    }
}
