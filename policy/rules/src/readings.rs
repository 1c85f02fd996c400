//! The ways in which servers, and the proxies in front of them, may read one path.

use percent_encoding::percent_decode;

/// A path with more readings than this is refused. Each level of escaping adds at least one.
pub(crate) const MAX_READINGS: usize = 64;

/// What a server may do to a path before it looks for the resource, apart from resolving `..`.
type Step = fn(&[u8]) -> Vec<u8>;
const STEPS: [Step; 4] = [decode, drop_parameters, normalize, drop_authority];

/// `path`, and what any steps in any order make of it. It stops once it has more than [`MAX_READINGS`].
pub(crate) fn all(path: &[u8]) -> Vec<Vec<u8>> {
    let mut readings = vec![path.to_vec()];
    let mut done = usize::from(!path.iter().any(|b| b"%;".contains(b)) && oddity(path).is_none());
    while done < readings.len() && readings.len() <= MAX_READINGS {
        for step in STEPS {
            let reading = step(&readings[done]);
            if !readings.contains(&reading) {
                readings.push(reading);
            }
        }
        done += 1;
    }
    readings
}

pub(crate) fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|b| *b == b'/')
}

fn decode(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// Java's servers drop `;parameters` from each segment.
fn drop_parameters(path: &[u8]) -> Vec<u8> {
    let names = segments(path).filter_map(|segment| segment.split(|b| *b == b';').next());
    Vec::from_iter(names).join(&b'/')
}

/// Takes backslashes for slashes, and drops empty and `.` segments.
fn normalize(path: &[u8]) -> Vec<u8> {
    let mut normal = Vec::with_capacity(path.len());
    for segment in path.split(|b| b"/\\".contains(b)) {
        if normal.last() != Some(&b'/') {
            normal.push(b'/');
        }
        if segment != b"." {
            normal.extend(segment);
        }
    }
    normal
}

/// A server that resolves the path as a relative URL takes `//a/b` for the path `/b` of the host `a`.
fn drop_authority(path: &[u8]) -> Vec<u8> {
    let is_slash = |b: &&u8| b"/\\".contains(b);
    match path {
        [b'/', b'/' | b'\\', rest @ ..] => {
            let rest = rest.iter().skip_while(is_slash).skip_while(|b| !is_slash(b)).skip(1);
            b"/".iter().chain(rest).copied().collect()
        }
        _ => path.to_vec(),
    }
}

/// What makes a path *odd*, if anything does: a form that servers resolve in different ways.
pub(crate) fn find_oddity(path: &[u8]) -> Option<&'static str> {
    oddity(path).or_else(|| {
        let decoded = path.iter().any(|b| b"%;".contains(b)).then(|| decode(path))?;
        oddity(&decoded).or_else(|| oddity(&drop_parameters(&decoded)))
    })
}

fn oddity(path: &[u8]) -> Option<&'static str> {
    if segments(path).any(|name| name == b"." || name == b"..") {
        return Some("a '.' or '..' segment");
    }
    (0..path.len()).find_map(|at| match &path[at..] {
        [b'/', b'/', ..] => Some("a doubled slash"),
        [b'\\', ..] => Some("a backslash"),
        [b'%', b'2', b'e' | b'E', ..] => Some("an escaped dot"),
        [b'%', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => None,
        [b'%', ..] => Some("a bad escape"),
        _ => None,
    })
}

/// What makes it impossible to list a path's readings, if anything does. A proxy that decodes a line break
/// can be made to send a second request, and only some servers decode `%uXXXX`.
pub(crate) fn find_hazard(path: &[u8]) -> Option<&'static str> {
    let decoded = std::borrow::Cow::from(percent_decode(path));
    (0..decoded.len()).find_map(|at| match &decoded[at..] {
        [byte, ..] if byte.is_ascii_control() => Some("a control character"),
        [b'%', b'u' | b'U', a, b, c, d, ..]
            if [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit) =>
        {
            Some("a %u escape")
        }
        _ => None,
    })
}
