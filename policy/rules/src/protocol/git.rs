//! The commands at the start of a `git-receive-pack` request, and git's way of refusing them.
//!
//! The request is a series of *pkt-lines*, each with its length in four hex digits, up to the
//! *flush* `0000`. Any push options come next, up to another flush. The pack follows, and is not read here. See `gitprotocol-pack(5)`.

use std::fmt;

use gix_packetline::blocking_io::encode::{band_to_write, flush_to_write, text_to_write};
use gix_packetline::decode::{Stream, streaming};
use gix_packetline::{Channel, PacketLineRef};
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// The most bytes that are read in search of the end of a push's commands.
pub const MAX_PUSH_COMMANDS: usize = 1 << 20;
const MAX_REFS: usize = 1000;
const MAX_REF_NAME: usize = 512;
const MAX_REASON: usize = 1000;
/// The most data in a packet of the older `side-band` capability.
const MAX_BAND_DATA: usize = 995;
/// The push options with which GitLab opens or labels a merge request. Others can merge it.
const MERGE_REQUEST_OPTIONS: [&str; 8] =
    ["assign", "create", "draft", "label", "milestone", "remove_source_branch", "target", "title"];
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// One command of a push.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefUpdate {
    /// The ref's full name, such as `refs/heads/main`.
    #[serde(rename = "ref")]
    pub name: String,
    /// The object that the ref has now, or zeros if the push creates it.
    pub old: String,
    /// The object that the ref is to have, or zeros if the push deletes it.
    pub new: String,
}

impl RefUpdate {
    fn parse(line: &[u8]) -> Option<Self> {
        let (old, rest) = str::from_utf8(line).ok()?.split_once(' ')?;
        let (new, name) = rest.split_once(' ')?;
        (is_object_id(old.as_bytes())
            && is_object_id(new.as_bytes())
            && old.len() == new.len()
            && is_ref_name(name))
        .then(|| Self { name: name.into(), old: old.to_lowercase(), new: new.to_lowercase() })
    }

    /// Whether the command deletes the ref.
    pub fn is_deletion(&self) -> bool {
        is_zero(&self.new)
    }
}

impl fmt::Display for RefUpdate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, old, new } = self;
        match (is_zero(old), is_zero(new)) {
            (_, true) => write!(f, "delete {name}"),
            (true, _) => write!(f, "create {name} at {new:.12}"),
            _ => write!(f, "move {name} from {old:.12} to {new:.12}"),
        }
    }
}

fn is_zero(object_id: &str) -> bool {
    object_id.bytes().all(|digit| digit == b'0')
}

fn is_object_id(text: &[u8]) -> bool {
    [SHA1_DIGITS, SHA256_DIGITS].contains(&text.len()) && text.iter().all(u8::is_ascii_hexdigit)
}

/// The rules of `git check-ref-format`. A lenient server could resolve `a/../main` to `main`.
pub(crate) fn is_ref_name(name: &str) -> bool {
    let is_component =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.len() <= MAX_REF_NAME
        && name.split('/').all(is_component)
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_ascii_control() || " ~^:?*[\\".contains(c))
}

/// The commands of a push, which are read as they arrive.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Push {
    /// The refs that it changes. Before a large push, git sends a probe that has none.
    pub updates: Vec<RefUpdate>,
    /// Whether one of its options could make GitLab merge the branch.
    pub(crate) may_merge: bool,
    has_options: bool,
    is_in_options: bool,
    /// How many bytes have been parsed.
    offset: usize,
    /// Whether the next line is inside the certificate of a signed push.
    is_in_certificate: bool,
    wants_report: bool,
    wants_side_band: bool,
}

impl Push {
    /// Continues with `body`, which is everything that has arrived so far. Returns whether the
    /// commands have ended.
    pub fn read(&mut self, body: &[u8]) -> Result<bool, Invalid> {
        loop {
            let (line, length) = match streaming(&body[self.offset..]) {
                Ok(Stream::Complete { line, bytes_consumed }) => (line, bytes_consumed),
                Ok(Stream::Incomplete { .. }) => return Ok(false),
                Err(_) => return Err(malformed()),
            };
            self.offset += length;
            match line {
                _ if self.offset > MAX_PUSH_COMMANDS => {
                    return Err(Invalid("its commands are longer than 1 MiB".into()));
                }
                PacketLineRef::Data(option) if self.is_in_options => {
                    self.may_merge |= may_merge(option)
                }
                PacketLineRef::Data(line) => self.read_line(line)?,
                PacketLineRef::Flush if !self.is_in_certificate && self.has_options => {
                    self.has_options = false;
                    self.is_in_options = true;
                }
                PacketLineRef::Flush if !self.is_in_certificate => return Ok(true),
                _ => return Err(malformed()),
            }
        }
    }

    fn read_line(&mut self, line: &[u8]) -> Result<(), Invalid> {
        if self.is_in_certificate {
            return self.read_certificate_line(line);
        }
        let mut parts = line.strip_suffix(b"\n").unwrap_or(line).splitn(2, |byte| *byte == 0);
        let command = parts.next().unwrap_or_default();
        for capability in parts.next().unwrap_or_default().split(|byte| *byte == b' ') {
            self.has_options |= capability.windows(12).any(|it| it == b"push-options");
            self.wants_report |= capability.starts_with(b"report-status");
            self.wants_side_band |= capability.starts_with(b"side-band");
        }
        match command {
            b"push-cert" => self.is_in_certificate = true,
            _ if command.strip_prefix(b"shallow ").is_some_and(is_object_id) => {}
            _ => self.add(command)?,
        }
        Ok(())
    }

    /// A server joins the certificate's packets, and then looks for commands between its header and
    /// its signature. So each packet must be one whole line, and any line that starts with an object
    /// id counts as a command, wherever it stands.
    fn read_certificate_line(&mut self, packet: &[u8]) -> Result<(), Invalid> {
        let line = packet.strip_suffix(b"\n").filter(|it| !it.contains(&b'\n') && !it.contains(&0));
        let line = line.ok_or_else(malformed)?;
        let start = line.trim_ascii_start().get(..SHA1_DIGITS);
        self.is_in_certificate = line != b"push-cert-end";
        if start.is_some_and(is_object_id) { self.add(line) } else { Ok(()) }
    }

    fn add(&mut self, command: &[u8]) -> Result<(), Invalid> {
        if self.updates.len() == MAX_REFS {
            return Err(Invalid("it changes more than 1,000 refs".into()));
        }
        self.updates.push(RefUpdate::parse(command).ok_or_else(malformed)?);
        Ok(())
    }

    /// The response body that rejects every ref, which git shows as `! [remote rejected] REF
    /// (reason)`. Returns `None` if the client has not asked for a report, and would see no failure.
    pub fn rejection(&self, reason: &str) -> Option<Vec<u8>> {
        let reason = reason.replace(char::is_control, " ");
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
        let mut report = Vec::new();
        text_to_write(b"unpack ok", &mut report).ok().filter(|_| self.wants_report)?;
        for update in &self.updates {
            text_to_write(format!("ng {} {reason}", update.name).as_bytes(), &mut report).ok()?;
        }
        flush_to_write(&mut report).ok()?;
        if !self.wants_side_band {
            return Some(report);
        }
        let mut bands = Vec::new();
        for data in report.chunks(MAX_BAND_DATA) {
            band_to_write(Channel::Data, data, &mut bands).ok()?;
        }
        flush_to_write(&mut bands).ok().map(|_| bands)
    }
}

/// GitLab finds an option's name anywhere in its text, so only a known one, exactly as written, is harmless.
fn may_merge(option: &[u8]) -> bool {
    let option = String::from_utf8_lossy(option);
    let name = option.trim_end().split('=').next().unwrap_or_default();
    let key = name.strip_prefix("merge_request.").or(name.strip_prefix("mr."));
    (option.contains("merge_request") || option.contains("mr."))
        && !key.is_some_and(|key| MERGE_REQUEST_OPTIONS.contains(&key))
}

fn malformed() -> Invalid {
    Invalid("it does not start with git's commands, for valid refs of up to 512 bytes".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(name: &str) -> String {
        format!("{} {} {name}", "0".repeat(40), "aB".repeat(20))
    }

    fn packets(lines: &[&str]) -> String {
        lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect()
    }

    /// The refs of a push, whose bytes arrive one at a time.
    fn refs(body: &str) -> Result<Vec<String>, Invalid> {
        let mut push = Push::default();
        for end in 0..=body.len() {
            if push.read(&body.as_bytes()[..end])? {
                return Ok(push.updates.into_iter().map(|update| update.name).collect());
            }
        }
        Err(Invalid("incomplete".into()))
    }

    #[test]
    fn every_command_is_found_among_shallow_lines_and_in_a_certificate() {
        let first = command("refs/heads/a") + "\0 report-status";
        let shallow = format!("shallow {}\n", "1".repeat(40));
        let plain = packets(&[&shallow, &first, &command("refs/heads/é\n")]);
        assert_eq!(refs(&(plain + "0000PACK")).unwrap(), ["refs/heads/a", "refs/heads/é"]);
        let signed = packets(&[
            "push-cert\0report-status",
            "certificate version 0.1\n",
            "\n",
            &command("refs/heads/a\n"),
            "-----BEGIN PGP SIGNATURE-----\n",
            &command("refs/heads/hidden\n"),
            "-----BEGIN PGP SIGNATURE-----\n",
            "push-cert-end\n",
        ]);
        assert_eq!(refs(&(signed + "0000")).unwrap(), ["refs/heads/a", "refs/heads/hidden"]);
        assert_eq!(refs("0000").unwrap(), [""; 0]);
    }

    #[test]
    fn an_option_that_could_merge_the_branch_is_found() {
        let may_merge = |option: &str| {
            let commands = packets(&[&(command("refs/heads/a") + "\0 push-options")]);
            let mut push = Push::default();
            assert!(!push.read(format!("{commands}0000").as_bytes()).unwrap());
            let body = format!("{commands}0000{}0000PACK", packets(&["ci.skip", option]));
            assert!(push.read(body.as_bytes()).unwrap());
            push.may_merge
        };
        for option in [
            "merge_request.auto_merge",
            ".mr.merge_when_pipeline_succeeds",
            "mr.description=/merge",
        ] {
            assert!(may_merge(option), "{option}");
        }
        for option in ["merge_request.create", "mr.title=Fix it", "topic=a"] {
            assert!(!may_merge(option), "{option}");
        }
    }

    #[test]
    fn commands_that_a_server_could_read_differently_are_refused() {
        let main = command("refs/heads/main\n");
        let (start, end) = main.split_at(20);
        let certificate = |lines: &[&str]| {
            packets(&[&["push-cert\0", "\n"], lines, &["push-cert-end\n"]].concat())
        };
        assert!(refs(&(certificate(&[&main]) + "0000")).is_ok());
        for body in [
            packets(&[&command("refs/heads/a/../main")]),
            packets(&[&command("refs/heads/a\nrefs/heads/main")]),
            packets(&[&command("refs/heads/a main")]),
            packets(&[&main.replacen(' ', "\t", 1)]),
            packets(&[&main]) + "0001",
            packets(&[&main]) + "0004",
            packets(&["push-cert\0", &main]),
            certificate(&[start, end]),
            certificate(&[&format!("nonce 1\n{main}")]),
            "PACK".into(),
        ] {
            assert!(refs(&(body.clone() + "0000")).is_err(), "{body}");
        }
    }

    #[test]
    fn a_push_is_read_up_to_its_limits() {
        let read = |lines: &[&str]| Push::default().read((packets(lines) + "0000").as_bytes());
        let longest = command(&"a".repeat(MAX_REF_NAME));
        assert_eq!(read(&[longest.as_str(); MAX_REFS]), Ok(true));
        assert!(read(&[longest.as_str(); MAX_REFS + 1]).unwrap_err().0.contains("1,000"));
        assert!(read(&[&format!("{longest}a")]).is_err());
        let shallow = format!("shallow {}", "1".repeat(40));
        assert_eq!(read(&vec![shallow.as_str(); 20_000]), Ok(true));
        assert!(read(&vec![shallow.as_str(); 200_000]).unwrap_err().0.contains("1 MiB"));
    }
}
