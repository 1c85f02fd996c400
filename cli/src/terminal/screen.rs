//! Tracks the terminal modes that a session has set, so that they can be restored on attaching and reset
//! on leaving. Its only I/O is asking for the terminal's size.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::{Duration, Instant};

/// The private modes that are off in a clean terminal: cursor keys, the kinds of mouse report, focus,
/// bracketed paste, and reports of the colour scheme.
const INPUT_MODES: [u16; 11] = [1, 9, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004, 2031];
const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];
const CURSOR_SHOWN: u16 = 25;
/// How much of a sequence is read. vte holds all of a title, and a sandbox could send one without end.
const MAX_SEQUENCE: usize = 4096;
const ESC: u8 = 0x1b;
const REDRAW: Duration = Duration::from_secs(2);

/// The modes of the user's terminal.
#[derive(Default)]
pub(super) struct Screen {
    parser: vte::Parser,
    modes: Modes,
    /// How many more bytes the parser is given, unless another sequence begins.
    allowance: usize,
}

#[derive(Debug, Default)]
struct Modes {
    input: BTreeSet<u16>,
    alternate: bool,
    cursor_hidden: bool,
    keypad: bool,
    /// The flags of kitty's keyboard protocol, once for each time that they were pushed.
    keyboard: Vec<u16>,
    /// The level of xterm's `modifyOtherKeys`.
    other_keys: u16,
}

impl Screen {
    /// Records the modes that `output` sets on its way to the terminal.
    pub(super) fn note<'a>(&mut self, output: &'a [u8]) -> &'a [u8] {
        // Only ASCII sets modes, and vte may skip the bytes that follow a character cut in two.
        for byte in output.iter().copied().filter(u8::is_ascii) {
            if byte == ESC {
                self.allowance = MAX_SEQUENCE;
            }
            if self.allowance > 0 {
                self.allowance -= 1;
                self.parser.advance(&mut self.modes, &[byte]);
            }
        }
        output
    }

    /// The output that redraws a clean terminal as it was after `history`. The history itself is not sent,
    /// because the terminal would answer its old queries again, and the answers arrive as typed input.
    pub(super) fn restore(&mut self, history: &[u8]) -> Vec<u8> {
        if history.is_empty() {
            return Vec::new();
        }
        let size = rustix::termios::tcgetwinsize(std::io::stdin()).ok();
        let size = size
            .map(|it| (it.ws_row, it.ws_col))
            .filter(|(rows, columns)| *rows > 1 && *columns > 1);
        let (rows, columns) = size.unwrap_or((24, 80));
        let mut emulator = vt100::Parser::new(rows, columns, 0);
        let started = Instant::now();
        // The sandbox may have chosen sequences that are very slow to emulate, so the time is limited.
        let pieces = self.note(history).split_inclusive(|byte| *byte == ESC);
        pieces.take_while(|_| started.elapsed() < REDRAW).for_each(|piece| emulator.process(piece));
        let Modes { input, alternate, keypad, keyboard, other_keys, .. } = &mut self.modes;
        keyboard.drain(..keyboard.len().saturating_sub(1));
        // What is on the screen now is scrolled away, and not wiped.
        let mut text = if *alternate { "\x1b[?1049h".into() } else { "\n".repeat(rows.into()) };
        text += &String::from_utf8_lossy(&emulator.screen().contents_formatted());
        let _ = input.iter().try_for_each(|mode| write!(text, "\x1b[?{mode}h"));
        let _ = keyboard.iter().try_for_each(|flags| write!(text, "\x1b[>{flags}u"));
        text += if *keypad { "\x1b=" } else { "" };
        if *other_keys > 0 {
            text += &format!("\x1b[>4;{other_keys}m");
        }
        text.into_bytes()
    }

    /// The output that resets the terminal.
    pub(super) fn reset(&self) -> Vec<u8> {
        let Modes { input, alternate, cursor_hidden, keypad, keyboard, other_keys } = &self.modes;
        // First end any sequence that was cut short. Then reset the scrolling region, keeping the
        // cursor in place, and the colours and the character set.
        let mut text = String::from("\x18\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x1b[?7h\x1b[?2026l");
        let _ = input.iter().try_for_each(|mode| write!(text, "\x1b[?{mode}l"));
        for (is_set, undo) in [
            (!keyboard.is_empty(), format!("\x1b[<{}u", keyboard.len()).as_str()),
            (*other_keys > 0, "\x1b[>4m"),
            (*keypad, "\x1b>"),
            (*cursor_hidden, "\x1b[?25h"),
            (*alternate, "\x1b[?1049l"),
        ] {
            text += if is_set { undo } else { "" };
        }
        text.into_bytes()
    }
}

impl vte::Perform for Modes {
    fn csi_dispatch(&mut self, params: &vte::Params, marks: &[u8], _: bool, action: char) {
        let numbers: Vec<u16> = params.iter().filter_map(|param| param.first().copied()).collect();
        match (marks, action, numbers.as_slice()) {
            (b"?", 'h' | 'l', modes) => {
                modes.iter().for_each(|mode| self.set(*mode, action == 'h'))
            }
            (b">", 'u', [flags, ..]) if self.keyboard.len() < 16 => self.keyboard.push(*flags),
            (b"<", 'u', [count, ..]) => {
                self.keyboard.truncate(self.keyboard.len().saturating_sub((*count).max(1).into()));
            }
            (b">", 'm', [4, level @ ..]) => self.other_keys = level.first().copied().unwrap_or(0),
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, marks: &[u8], _: bool, action: u8) {
        match (marks, action) {
            ([], b'=' | b'>') => self.keypad = action == b'=',
            ([], b'c') => *self = Self::default(),
            _ => {}
        }
    }
}

impl Modes {
    fn set(&mut self, mode: u16, on: bool) {
        match mode {
            CURSOR_SHOWN => self.cursor_hidden = !on,
            _ if ALTERNATE_SCREENS.contains(&mode) => self.alternate = on,
            _ if on && INPUT_MODES.contains(&mode) => drop(self.input.insert(mode)),
            _ => drop(self.input.remove(&mode)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_is_undone_wherever_the_output_was_cut() {
        let output = ["\u{301}\x1b".as_bytes(), b"\xce="].concat();
        for at in 0..=output.len() {
            let mut screen = Screen::default();
            screen.note(&output[..at]);
            screen.note(&output[at..]);
            assert!(screen.reset().ends_with(b"\x1b>"), "{at}");
        }
    }

    #[test]
    fn a_sequence_is_read_up_to_the_limit_and_the_next_one_after_any_length() {
        for (length, is_read) in [(4096, true), (4097, false), (4 << 20, false)] {
            let mut screen = Screen::default();
            screen.note(format!("\x1b[?{}25l", "0".repeat(length - 6)).as_bytes());
            assert_eq!(screen.modes.cursor_hidden, is_read, "{length}");
            screen.note(format!("\x1b]0;{}\x07\x1b=", "x".repeat(length)).as_bytes());
            assert!(screen.modes.keypad, "{length}");
        }
    }
}
