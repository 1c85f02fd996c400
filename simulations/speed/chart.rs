//! The chart in `docs/performance.md`: for each load, a bar for each route, as a ratio to Squid.

use std::fmt::Write;

const LEFT: f64 = 250.0;
/// The width of Squid's bar, and how many times that a bar may be.
const UNIT: f64 = 180.0;
const LONGEST: f64 = 2.5;
const BAR: usize = 18;

/// `rows` are each load's name with each route's name and ratio.
pub(crate) fn draw(rows: &[(&str, Vec<(&str, f64)>)]) -> String {
    let mut marks = String::new();
    let mut y = 40;
    for (load, bars) in rows {
        writeln!(marks, r#"<text x="10" y="{}" font-weight="bold">{load}</text>"#, y + 12).unwrap();
        y += BAR;
        for (route, ratio) in bars {
            let width = UNIT * ratio.min(LONGEST);
            let colour = if *route == "Umbra" { "#5b3fd0" } else { "#b4b4bc" };
            writeln!(
                marks,
                r#"<text x="{}" y="{line}" text-anchor="end">{route}</text><rect x="{LEFT}" y="{y}" width="{width:.0}" height="14" fill="{colour}"/><text x="{:.0}" y="{line}">{ratio:.2}</text>"#,
                LEFT - 8.0,
                LEFT + width + 6.0,
                line = y + 12,
            )
            .unwrap();
            y += BAR;
        }
        y += 8;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22">Ratio to Squid with no policy. More is better. Bars are cut at {LONGEST}.</text>
{marks}</svg>
"#
    )
}
