//! What people type and pipe: durations, sizes, times, files and answers.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use umbra_client::team::Identity;
use umbra_ledger::{Ticket, Time};
use umbra_rules::{Certificates, Name, decode_text};
use umbra_store::Clock;
use zeroize::Zeroizing;

/// A day, in milliseconds.
pub(crate) const DAY: Time = 86_400_000;
const MAX_CA: usize = 128 << 10;
const MAX_TICKET: usize = 128 << 10;
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// `90s`, `1h30m`, `7d`, or a bare number of seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let spelled =
        || text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
    let seconds =
        text.parse().ok().and_then(|seconds| SignedDuration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(spelled).and_then(|duration| Duration::try_from(duration).ok());
    duration
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| "give a duration such as 90s, 15m, 24h or 7d, of up to 100 years".into())
}

/// An RFC 3339 time, a date, or a duration before now.
pub(crate) fn time(text: &str) -> Result<Time, String> {
    let midnight = || format!("{}T00:00:00Z", text.trim()).parse().ok();
    match (text.trim().parse::<Timestamp>().ok().or_else(midnight), duration(text)) {
        (Some(time), _) => Ok(time.as_millisecond().max(0) as Time),
        (None, Ok(ago)) => Ok(Clock::system().now().saturating_sub(ago.as_millis() as Time)),
        _ => Err("give a time such as 2030-01-31T12:00:00Z, or how long ago, such as 15m".into()),
    }
}

/// `512M`, `4G` or `4GiB`, in powers of 1024.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power = ["m", "g", "t"]
        .iter()
        .position(|prefix| matches!(unit.strip_prefix(prefix), Some("" | "b" | "i" | "ib")));
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024_f64.powi(2 + power as i32));
    bytes
        .filter(|bytes| (64e6..1e16).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "give a size of 64M or more, such as 4G".into())
}

/// The address of a service.
pub(crate) fn url(text: &str) -> Result<String, String> {
    let is_plain = |url: &url::Url| {
        ["http", "https"].contains(&url.scheme())
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    let url = url::Url::parse(text.trim()).ok().filter(is_plain);
    let url = url.ok_or("give an http or https URL, with no password or query")?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// A file, or standard input for `-`, of at most `limit` bytes.
pub(crate) fn file(path: &Path, limit: usize) -> Result<Zeroizing<Vec<u8>>> {
    let is_piped = path.as_os_str() == "-";
    let name = if is_piped { "standard input".into() } else { path.display().to_string() };
    let mut bytes = Zeroizing::new(Vec::new());
    let mut read = |from: &mut dyn Read| from.take(limit as u64 + 1).read_to_end(&mut bytes);
    let size = match is_piped {
        true => read(&mut std::io::stdin()),
        false => File::open(path).and_then(|mut file| match file.metadata()?.len() as usize {
            size if size > limit => Ok(size),
            _ => read(&mut file),
        }),
    };
    if size.with_context(|| format!("cannot read {name}"))? > limit {
        bail!("{name} is larger than the limit of {}", indicatif::HumanBytes(limit as u64));
    }
    Ok(bytes)
}

/// A text file, however it was saved.
pub(crate) fn text(path: &Path, limit: usize) -> Result<Zeroizing<String>> {
    Ok(decode_text(&file(path, limit)?)
        .with_context(|| format!("cannot read {}", path.display()))?
        .into())
}

/// The certificates in a PEM file.
pub(crate) fn ca(path: &Path) -> Result<Certificates> {
    let pem = text(path, MAX_CA).context("cannot read a certificate in PEM")?;
    pem.parse().with_context(|| path.display().to_string())
}

pub(crate) fn ticket(path: &Path) -> Result<Ticket> {
    Ok(text(path, MAX_TICKET)?.parse()?)
}

/// The tickets in a file that may hold several.
pub(crate) fn tickets(path: &Path) -> Result<Vec<Ticket>> {
    Ok(Ticket::parse_all(&text(path, MAX_TICKET)?)?)
}

/// Asks before something that cannot be undone, unless `yes` is set. Without a terminal it fails.
pub(crate) fn confirm(yes: bool, what: &str) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(crate::exit::with(
            crate::exit::USAGE,
            format!("this would {what}; say so with --yes"),
        ));
    }
    eprint!("This will {what}. Go on? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()) {
        bail!("nothing was changed");
    }
    Ok(())
}

/// Has a person confirm a rule that a sandbox has influenced. Without a terminal, nothing is asked.
pub(crate) fn review(yes: bool, what: &str) -> Result<()> {
    confirm(yes || !std::io::stdin().is_terminal(), &crate::output::sanitize(what))
}

/// The `member` name if one is given, or else the login name, and this machine's name.
pub(crate) fn identity(member: Option<Name>) -> Identity {
    Identity { member: member.unwrap_or_else(user_name), device: device_name() }
}

fn user_name() -> Name {
    let mut names = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .filter_map(|variable| std::env::var(variable).ok());
    names.find_map(|name| name.parse().ok()).unwrap_or_else(|| fixed_name("me"))
}

/// This machine's name, or `device`.
pub(crate) fn device_name() -> Name {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .parse()
        .unwrap_or_else(|_| fixed_name("device"))
}

pub(crate) fn fixed_name(name: &'static str) -> Name {
    name.parse().expect("the names that are written in the program are valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_sizes_and_times_read_as_people_write_them() {
        for (text, seconds) in [("30", 30), (" 1H30m", 5400), ("7d", 604_800)] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)));
        }
        assert!(["-1", "soon", "1e30", "nan"].iter().all(|text| duration(text).is_err()));
        assert_eq!(
            [size("4G"), size("4 GiB"), size("4096mb")],
            [Ok(4 << 30), Ok(4 << 30), Ok(4 << 30)]
        );
        assert!(size("4").is_err() && size("4x").is_err());
        assert_eq!(
            [time("1970-01-02"), time("1970-01-02T01:00:00+01:00")],
            [Ok(86_400_000), Ok(86_400_000)]
        );
    }
}
