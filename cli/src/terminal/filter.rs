//! Decides which of a sandbox's output may reach the user's terminal. No I/O.
//!
//! Text passes, and so do the control sequences that draw, set a mode or ask about the terminal itself.
//! All others are dropped: through some, a program reaches the clipboard, files, a printer or the
//! terminal's remote control. A sequence is held until it is whole and then passed in one piece, so no
//! way of splitting or nesting makes the terminal read anything but what was checked here.

const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;
/// The control characters that draw: bell, backspace, tab, the line ends, and the character sets' shifts.
const DRAWING: &[u8] = b"\x07\x08\t\n\x0b\x0c\r\x0e\x0f";
/// The longest sequence that is held. An image or a copied text may be this large.
const MAX_SEQUENCE: usize = 4 << 20;

/// The operating system commands that set the title, colours, the pointer's shape, the size of text
/// or a prompt's mark, or that ask for a colour.
const DRAWING_COMMANDS: [u32; 30] = [
    0, 1, 2, 4, 5, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 22, 66, 104, 105, 110, 111, 112, 113,
    114, 115, 116, 117, 118, 119, 133,
];
/// The private modes for VT52 and Tektronix, in which a terminal reads what follows in another way.
const OTHER_LANGUAGES: [u32; 2] = [2, 38];
/// The window operations that report a size or a state, or that save and restore the title. Others
/// move the window, or type its title as input.
const WINDOW_REPORTS: [u32; 9] = [11, 13, 14, 15, 16, 18, 19, 22, 23];

#[derive(Debug, Default)]
pub(super) struct Filter {
    may_write_clipboard: bool,
    state: State,
    /// The sequence or the character that is not yet whole.
    held: Vec<u8>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Text,
    /// After `ESC`.
    Escape,
    /// After `ESC [`.
    Control,
    /// In a sequence that holds a string, such as `ESC ]`.
    String,
    /// After an `ESC` in such a string, which ends it if a backslash follows.
    StringEscape,
}

impl Filter {
    pub(super) fn new(may_write_clipboard: bool) -> Self {
        Self { may_write_clipboard, ..Self::default() }
    }

    /// Takes the next chunk of output, and returns the part that may be shown now.
    pub(super) fn pass(&mut self, output: &[u8]) -> Vec<u8> {
        let mut shown = Vec::with_capacity(output.len());
        output.iter().for_each(|byte| self.step(*byte, &mut shown));
        shown
    }

    fn step(&mut self, byte: u8, shown: &mut Vec<u8>) {
        match (self.state, byte) {
            (State::Text, 0x80..) => self.continue_character(byte, shown),
            (State::Text, _) if !self.held.is_empty() => {
                self.replace_character(shown);
                self.step(byte, shown);
            }
            (State::Text, b' '..=b'~') => shown.push(byte),
            (State::StringEscape, b'\\') => self.end_string(b"\x1b\\", shown),
            (State::StringEscape, _) => {
                self.begin_sequence();
                self.step(byte, shown);
            }
            (State::String, ESC) => self.state = State::StringEscape,
            (State::String, BEL) if self.held.starts_with(b"\x1b]") => {
                self.end_string(&[BEL], shown)
            }
            (_, ESC) => self.begin_sequence(),
            (_, CAN | SUB) => self.end(false, shown),
            (State::String, _) => self.hold(byte),
            // A terminal obeys these even in the middle of a sequence.
            (_, ..b' ' | 0x7f) => shown.extend(DRAWING.contains(&byte).then_some(byte)),
            (_, 0x80..) => {
                self.end(false, shown);
                self.step(byte, shown);
            }
            (State::Escape, b'[') if self.held.len() == 1 => self.enter(State::Control, byte),
            (State::Escape, b']' | b'P' | b'X' | b'^' | b'_' | b'k') if self.held.len() == 1 => {
                self.enter(State::String, byte)
            }
            (State::Escape, ..b'0') | (State::Control, ..b'@') => self.hold(byte),
            (state, _) => {
                self.hold(byte);
                let is_allowed = match state {
                    State::Escape => is_allowed_escape(&self.held[1..]),
                    _ => is_allowed_control(&self.held[2..]),
                };
                self.end(is_allowed, shown);
            }
        }
    }

    /// Only whole UTF-8 passes. Other bytes, and the characters U+0080 to U+009F, are controls to some terminals.
    fn continue_character(&mut self, byte: u8, shown: &mut Vec<u8>) {
        self.held.push(byte);
        match str::from_utf8(&self.held) {
            Ok(character) => {
                let is_text = !character.contains(char::is_control);
                self.end(is_text, shown);
            }
            Err(error) if error.error_len().is_none() => {}
            Err(_) => {
                let may_begin_another = self.held.len() > 1;
                self.replace_character(shown);
                if may_begin_another {
                    self.continue_character(byte, shown);
                }
            }
        }
    }

    fn replace_character(&mut self, shown: &mut Vec<u8>) {
        self.held.clear();
        shown.extend("\u{fffd}".as_bytes());
    }

    fn begin_sequence(&mut self) {
        self.held.clear();
        self.enter(State::Escape, ESC);
    }

    fn enter(&mut self, state: State, byte: u8) {
        self.state = state;
        self.hold(byte);
    }

    fn hold(&mut self, byte: u8) {
        if self.held.len() <= MAX_SEQUENCE {
            self.held.push(byte);
        }
    }

    fn end(&mut self, is_allowed: bool, shown: &mut Vec<u8>) {
        if is_allowed && self.held.len() <= MAX_SEQUENCE {
            shown.extend(&self.held);
        }
        self.held.clear();
        self.state = State::Text;
    }

    fn end_string(&mut self, terminator: &[u8], shown: &mut Vec<u8>) {
        if self.held.len() > MAX_SEQUENCE {
            return self.end(false, shown);
        }
        // Some programs wrap the lines of an image or of a copied text.
        self.held.retain(|byte| !b"\r\n".contains(byte));
        let text = str::from_utf8(&self.held[2..]).ok().filter(|it| !it.contains(char::is_control));
        let is_allowed = text.is_some_and(|text| match self.held[1] {
            b']' => self.is_allowed_command(text),
            b'P' => is_allowed_device_control(text),
            b'_' => is_inline_image(text),
            _ => false,
        });
        self.held.extend(terminator);
        self.end(is_allowed, shown);
    }

    fn is_allowed_command(&self, text: &str) -> bool {
        let (number, rest) = text.split_once(';').unwrap_or((text, ""));
        let (first, last) = rest.split_once(';').unwrap_or((rest, ""));
        match plain_number(number) {
            // A link to anything but the web would open this machine's files or programs.
            Some(8) => {
                last.is_empty() || ["https://", "http://"].iter().any(|it| last.starts_with(it))
            }
            // Of these, only 4 draws: a progress bar.
            Some(9) => first == "4" && consists_of(last, "0123456789;"),
            Some(52) => {
                self.may_write_clipboard && consists_of(first, "cpqs01234567") && is_base64(last)
            }
            Some(number) => DRAWING_COMMANDS.contains(&number),
            None => false,
        }
    }
}

/// `sequence` is what follows `ESC`.
fn is_allowed_escape(sequence: &[u8]) -> bool {
    match sequence {
        // The cursor, tab stops, scrolling, the keypad, character sets' shifts, and a reset.
        [last] => b"6789=>DEHMNOcno|}~".contains(last),
        // Character sets, and the size of a line.
        [b'(' | b')' | b'*' | b'+' | b'-' | b'.' | b'/' | b'#', _] | b"%G" => true,
        _ => false,
    }
}

/// `sequence` is what follows `ESC [`.
fn is_allowed_control(sequence: &[u8]) -> bool {
    let is_parameter = |byte: &&u8| (b'0'..=b'?').contains(*byte);
    let (parameters, function) =
        sequence.split_at(sequence.iter().take_while(is_parameter).count());
    let text = str::from_utf8(parameters).unwrap_or_default();
    let mut numbers = text.trim_start_matches('?').split([';', ':']).map(plain_number);
    match function {
        b"t" => {
            !text.starts_with('?')
                && numbers.next().flatten().is_some_and(|it| WINDOW_REPORTS.contains(&it))
        }
        b"h" | b"l" if text.starts_with('?') => {
            numbers.all(|mode| mode.is_some_and(|it| !OTHER_LANGUAGES.contains(&it)))
        }
        // `i` is left out, because it starts the printer.
        [last] => b"@ABCDEFGHIJKLMPSTWXZ`abcdefghjklmnpqrsu".contains(last),
        // The cursor's shape, a soft reset, questions about modes, and rectangles and columns. Not
        // among these is `*y`, by whose checksums a program can read the screen.
        _ => [
            " q", " @", " A", "!p", "\"q", "$p", "$r", "$t", "$v", "$x", "$z", "${", "'}", "'~",
            "#{", "#}", "#P", "#Q",
        ]
        .iter()
        .any(|known| known.as_bytes() == function),
    }
}

/// Questions about a setting or a capability, and sixel images.
fn is_allowed_device_control(text: &str) -> bool {
    // A terminal may repeat a question in its answer, which is typed as input.
    if let Some(setting) = text.strip_prefix("$q") {
        return setting.len() <= 3;
    } else if let Some(names) = text.strip_prefix("+q") {
        return names.chars().all(|c| c.is_ascii_hexdigit() || c == ';');
    }
    text.split_once('q').is_some_and(|(parameters, _)| consists_of(parameters, "0123456789;"))
}

/// Whether it is an image in kitty's protocol that brings its own data. Others name a file to read or delete.
fn is_inline_image(text: &str) -> bool {
    let (keys, data) = text.split_once(';').unwrap_or((text, ""));
    let is_allowed = |key: &str| match key.as_bytes() {
        [b't', b'=', medium @ ..] => medium == b"d",
        [name, b'=', value @ ..] => {
            name.is_ascii_alphabetic()
                && value.iter().all(|it| it.is_ascii_alphanumeric() || *it == b'-')
        }
        other => other.is_empty(),
    };
    keys.strip_prefix('G').is_some_and(|keys| keys.split(',').all(is_allowed)) && is_base64(data)
}

fn plain_number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| consists_of(text, "0123456789"))
}

fn consists_of(text: &str, characters: &str) -> bool {
    text.chars().all(|c| characters.contains(c))
}

fn is_base64(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown of `output`. It checks that this is the same wherever the output is split.
    fn shown(output: impl AsRef<[u8]>, may_write_clipboard: bool) -> String {
        let output = output.as_ref();
        let whole = Filter::new(may_write_clipboard).pass(output);
        for cut in 0..output.len() {
            let mut filter = Filter::new(may_write_clipboard);
            assert_eq!([filter.pass(&output[..cut]), filter.pass(&output[cut..])].concat(), whole);
        }
        String::from_utf8(whole).unwrap()
    }

    #[test]
    fn what_draws_sets_a_mode_or_asks_about_the_terminal_passes_unchanged() {
        for output in [
            "plain \u{e9}\u{754c}\u{1f600}\r\n\t\x08\x07\x0e\x0f",
            "\x1b[38:2::1:2:3m\x1b[?1049h\x1b[2J\x1b[>1u\x1b[?u\x1b[>4;2m\x1b[2 q\x1b[?2026$p\x1b[6n\x1b[>q",
            "\x1b7\x1b8\x1bM\x1b(0\x1b(B\x1b=\x1bc\x1b[22;0;0t\x1b[18t\x1b[c",
            "\x1b]0;title \u{2733}\x07\x1b]11;?\x1b\\\x1b]4;1;?\x07\x1b]112\x07\x1b]133;A\x07\x1b]9;4;1;50\x07",
            "\x1b]8;id=1;https://example.test/a;b\x1b\\link\x1b]8;;\x1b\\",
            "\x1bP+q544e\x1b\\\x1bP$q q\x1b\\\x1bP0;1q#0~~-\x1b\\\x1b_Ga=T,f=100,t=d;AAAA\x1b\\",
        ] {
            assert_eq!(shown(output, false), output);
        }
    }

    #[test]
    fn what_reaches_beyond_the_terminal_is_dropped_however_it_is_written() {
        let sequences: [&[u8]; _] = [
            b"\x1b]52;c;?\x07",
            b"\x1b]052;c;?\x1b\\",
            b"\x1b]5\n2;c;?\x07",
            b"\x1b\x00]52;c;?\x07",
            b"\x1b]5522;type=read;Kg==\x1b\\",
            b"\x1bPtmux;\x1b\x1b]52;c;?\x07\x1b\\",
            b"\x1bP\x1b]52;c;?\x07\x1b\\",
            b"\x1b]0;title\x1b]52;c;?\x07",
            b"\x1b]0;title\xc2\x9c\xc2\x9d52;c;?\x07",
            b"\x1b]1337;File=name=YQ==:YQ==\x07",
            b"\x1b]5113;ac=send\x1b\\",
            b"\x1b]7;file://host/etc\x07",
            b"\x1b]8;;file:///etc/passwd\x07",
            b"\x1b]9;7;calc\x07",
            b"\x1b]777;notify;a;b\x07",
            b"\x1bP@kitty-cmd{\"cmd\":\"ls\"}\x1b\\",
            b"\x1bP1000p\x1b\\",
            b"\x1bP$q;rm -r .\x1b\\",
            b"\x1b_Ga=T,t=f;L2V0Yw==\x1b\\",
            b"\x1bkname\x1b\\",
            b"\x1b[5i\x1b[?4i\x1b[21t\x1b[021t\x1b[8;1;1t\x1b[1;1;1;1;1;1*y",
            b"\x1b[?2l\x1b[?25;038h\x1b]6;file:///etc\x07\x1b]21;typed=?\x07",
            b"\x05\x18\x1b G\x1b%@",
        ];
        for sequence in sequences {
            for may_write_clipboard in [false, true] {
                let shown = shown([b"a", sequence, b"b"].concat(), may_write_clipboard);
                assert_eq!(shown, "ab", "{}", sequence.escape_ascii());
            }
        }
        assert_eq!(shown(b"\x9d52;c;?\x07", true), "\u{fffd}52;c;?\x07");
        assert_eq!(shown("\u{9d}52;c;?\x07", true), "52;c;?\x07");
        // The bytes on either side of a dropped sequence must not join into a new sequence.
        assert_eq!(shown(b"\x1b\x1b[5i]52;c;?\x07", true), "]52;c;?\x07");
        assert_eq!(shown(b"\xc2\x1b[5i\x9d", true), "\u{fffd}\u{fffd}");
    }

    #[test]
    fn the_clipboard_is_written_only_if_the_user_allows_it() {
        let copy = "\x1b]52;c;aGVsbG8=\x07";
        assert_eq!(shown(copy, false), "");
        assert_eq!(shown(copy, true), copy);
    }

    #[test]
    fn a_sequence_passes_up_to_the_limit_and_the_next_one_after_any_length() {
        for (length, passes) in
            [(MAX_SEQUENCE, true), (MAX_SEQUENCE + 1, false), (3 * MAX_SEQUENCE, false)]
        {
            let title = format!("\x1b]0;{}\x07", "x".repeat(length - 5));
            let mut filter = Filter::default();
            assert_eq!(filter.pass(title.as_bytes()).len(), if passes { length } else { 0 });
            assert_eq!(filter.pass(b"\x1b[1m"), b"\x1b[1m");
        }
    }
}
