//! A real terminal emulator: tmux, with a shell in a home's environment.

use std::time::Instant;

use super::{Home, TIMEOUT, eventually};

pub(crate) struct Terminal<'a> {
    home: &'a Home,
    socket: tempfile::TempDir,
}

impl<'a> Terminal<'a> {
    pub(crate) fn open(home: &'a Home, columns: u16, rows: u16) -> Self {
        let terminal = Self { home, socket: tempfile::tempdir().unwrap() };
        let columns = columns.to_string();
        let rows = rows.to_string();
        let binary = std::path::Path::new(env!("CARGO_BIN_EXE_umbra")).parent().unwrap().display();
        let shell = format!("PATH='{binary}':$PATH PS1='laptop> ' exec sh");
        terminal.tmux(&["new-session", "-d", "-x", &columns, "-y", &rows, &shell]);
        terminal.shows("laptop>");
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = self.home.program("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.socket.path().join("socket"))
            .args(arguments);
        String::from_utf8_lossy(&tmux.env_remove("TMUX").output().unwrap().stdout).into_owned()
    }

    /// Types a line.
    pub(crate) fn enter(&self, line: &str) -> &Self {
        self.tmux(&["send-keys", "-l", line]);
        self.press("Enter")
    }

    /// Presses a key, by tmux's name for it.
    pub(crate) fn press(&self, key: &str) -> &Self {
        self.tmux(&["send-keys", key]);
        self
    }

    /// Pastes text, as a bracketed paste if the program has enabled that mode.
    pub(crate) fn paste(&self, text: &str) {
        self.tmux(&["set-buffer", "--", text, ";", "paste-buffer", "-p"]);
    }

    /// Pastes `text` and presses Enter until `answer` is on the screen. A program that is still
    /// starting may drop either.
    #[track_caller]
    pub(crate) fn submit(&self, text: &str, answer: &str) {
        let mut sent = None::<Instant>;
        eventually(answer, || {
            let screen = self.screen();
            if !screen.contains(answer) && sent.is_none_or(|time| time.elapsed() > TIMEOUT / 2) {
                self.paste(text);
                self.shows(text).press("Enter");
                sent = Some(Instant::now());
            }
            screen.contains(answer)
        });
    }

    pub(crate) fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-pJ"])
    }

    /// Waits until `text` is on the screen.
    #[track_caller]
    pub(crate) fn shows(&self, text: &str) -> &Self {
        eventually(text, || self.screen().contains(text));
        self
    }

    /// Whether the bell has rung.
    pub(crate) fn has_rung(&self) -> bool {
        self.tmux(&["display-message", "-p", "#{window_bell_flag}"]).trim() == "1"
    }

    /// Whether the alternate screen, mouse reports and the cursor are on, as ones and zeros.
    pub(crate) fn modes(&self) -> String {
        self.tmux(&["display-message", "-p", "#{alternate_on}#{mouse_any_flag}#{cursor_flag}"])
            .trim()
            .into()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The screen:\n{}", self.screen().trim_end());
        }
        self.tmux(&["kill-server"]);
    }
}
