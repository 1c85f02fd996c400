//! Running a command, and asserting on its output.

use std::io::Write;
use std::process::{Child, Command};
use std::sync::mpsc;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{TIMEOUT, read_all, read_until};

/// A running command, which is killed when this value is dropped.
pub(crate) struct Running(
    pub(crate) Child,
    #[expect(dead_code, reason = "dropping it cancels the watchdog")] Option<mpsc::Sender<()>>,
);

impl Running {
    /// Starts `command`, and kills it after twenty minutes, so that no test can wait on it for ever.
    /// Building an image while all the other tests run can take more than ten.
    pub(crate) fn start(command: &mut Command) -> Self {
        let child = command.spawn().unwrap();
        let (alive, dropped) = mpsc::channel();
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        std::thread::spawn(move || {
            let _ = dropped.recv_timeout(20 * TIMEOUT);
            let _ = pidfd_send_signal(process, Signal::KILL);
        });
        Self(child, Some(alive))
    }

    /// Starts a daemon, which may run for any length of time.
    pub(crate) fn without_timeout(command: &mut Command) -> Self {
        Self(command.spawn().unwrap(), None)
    }

    /// Reads the command's output up to and including `text`.
    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) -> String {
        read_until(self.0.stdout.as_mut().unwrap(), text)
    }

    pub(crate) fn finish(mut self, input: &[u8]) -> Outcome {
        let mut stdin = self.0.stdin.take().unwrap();
        let stdout = self.0.stdout.take();
        let stderr = self.0.stderr.take();
        std::thread::scope(|scope| {
            // A command may rightly end without reading its input.
            scope.spawn(move || stdin.write_all(input).is_ok());
            let stderr = scope.spawn(|| read_all(stderr.unwrap()));
            let stdout = read_all(stdout.unwrap());
            Outcome { code: self.0.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
        })
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Asserts success with a warning that contains `message`, and returns the output.
    #[track_caller]
    pub(crate) fn warns(self, message: &str) -> String {
        self.fails(0, message).stdout
    }

    /// Asserts the exit code, and that stderr contains `message`.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, message: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(message),
            "expected {code} and {message:?}: {self:#?}"
        );
        self
    }
}
