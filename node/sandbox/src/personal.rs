//! The variables that make a session feel like its member's own machine: terminal, time zone, locale and git identity.

use std::collections::BTreeMap;
use std::path::Path;

const TERMINFO: [&str; 2] = ["usr/share/terminfo", "usr/lib/terminfo"];
/// Every current terminal understands this one's sequences.
const COMMON_TERMINAL: &str = "xterm-256color";

/// Those of a device's `variables` that a session gets. A time zone or locale that `image` lacks is left
/// out, because programs would warn about it or misread it. ssh itself sets `TERM`, so that is set here only
/// to replace one that `image` lacks.
pub(crate) fn usable<'a>(
    variables: &'a BTreeMap<String, String>,
    image: &'a Path,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let has = |folder: &str, name: &str| {
        let is_plain = |part: &str| !part.is_empty() && !part.starts_with('.');
        name.split('/').all(is_plain) && image.join(folder).join(name).symlink_metadata().is_ok()
    };
    let is_known = |terminal: &str| {
        let entry = format!("{terminal:.1}/{terminal}");
        TERMINFO.iter().any(|folder| has(folder, &entry))
    };
    let terminal = variables.get("TERM").filter(|it| !is_known(it));
    let terminal = terminal.map(|_| ("TERM", COMMON_TERMINAL));
    let is_usable = move |(name, value): &(&str, &str)| match *name {
        "COLORTERM" | "UMBRA_OWN_GIT_NAME" | "UMBRA_OWN_GIT_EMAIL" => true,
        "TZ" => has("usr/share/zoneinfo", value),
        "LANG" => has("usr/lib/locale", &locale_folder(value)),
        _ => {
            let is_category = |it: &str| it.bytes().all(|byte| byte.is_ascii_uppercase());
            name.strip_prefix("LC_").is_some_and(is_category)
                && has("usr/lib/locale", &locale_folder(value))
        }
    };
    let given = variables.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    given.filter(is_usable).chain(terminal)
}

/// glibc keeps `de_DE.UTF-8` in the folder `de_DE.utf8`.
/// The terminal's filter needs UTF-8, so other encodings have no folder here.
fn locale_folder(locale: &str) -> String {
    match locale.split_once('.') {
        Some((language, codeset)) if codeset.to_lowercase().replace('-', "") == "utf8" => {
            format!("{language}.utf8")
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_variables_with_values_that_the_image_has_are_used() {
        let image = tempfile::tempdir().unwrap();
        for folder in ["usr/share/zoneinfo/Europe/Berlin", "usr/lib/locale/de_DE.utf8"] {
            std::fs::create_dir_all(image.path().join(folder)).unwrap();
        }
        let is_used = |name: &str, value: &str| {
            usable(&[(name.into(), value.into())].into(), image.path()).count() == 1
        };
        assert!(is_used("TZ", "Europe/Berlin") && is_used("LC_TIME", "de_DE.UTF-8"));
        assert!(
            !is_used("TZ", "Mars/Olympus") && !is_used("TZ", "../../..") && !is_used("TZ", "/etc")
        );
        assert!(!is_used("LANG", "fr_FR.UTF-8") && !is_used("LANG", "de_DE.ISO-8859-1"));
        assert!(!is_used("LD_PRELOAD", "de_DE.utf8") && !is_used("LC_\" X", "de_DE.utf8"));
    }
}
