//! The table and the chart for the results of `scale.rs`.

use std::collections::BTreeMap;

type Figures = BTreeMap<String, u64>;

/// Each row's title, its counter, a divisor, and whether to divide by the number of nodes too.
const ROWS: [(&str, &str, f64, bool); 12] = [
    ("Gateways", "gateways", 1.0, false),
    ("Seconds until every node enforces an edit, median", "median ms to converge", 1e3, false),
    ("The same, longest", "longest ms to converge", 1e3, false),
    ("KB for each node and edit", "bytes an edit", 1e3, true),
    ("KB a minute for each idle node", "idle bytes a minute", 1e3, true),
    ("Handshakes for each node at start-up", "handshakes", 0.5, true),
    ("Quotes for each node", "quotes", 1.0, true),
    ("Quotes of the busiest", "most quotes", 1.0, false),
    ("Seconds until every node has a gateway", "ms until each has a gateway", 1e3, false),
    ("Seconds until the last link is made", "ms until the last quote", 1e3, false),
    ("KB for each node at start-up", "start-up bytes", 1e3, true),
    ("KB of ledger", "ledger bytes", 1e3, false),
];
/// The rows that are drawn.
const PANELS: [usize; 4] = [1, 3, 5, 8];
const WIDTH: f64 = 380.0;
const HEIGHT: f64 = 170.0;

fn value(row: usize, figures: &Figures) -> f64 {
    let (_, figure, unit, is_each) = ROWS[row];
    figures[figure] as f64 / unit / if is_each { figures["nodes"] as f64 } else { 1.0 }
}

fn formatted(value: f64) -> String {
    let is_whole = value.fract() == 0.0 || value >= 20.0;
    let decimals = if is_whole { 0 } else { 1 + usize::from(value < 2.0) };
    format!("{value:.decimals$}")
}

pub(crate) fn table(sizes: &[Figures]) -> String {
    let line = |name: &str, cell: &dyn Fn(&Figures) -> String| {
        format!("| {name} | {} |\n", Vec::from_iter(sizes.iter().map(cell)).join(" | "))
    };
    let rows = (0..ROWS.len()).map(|row| line(ROWS[row].0, &|it| formatted(value(row, it))));
    line("Nodes", &|it| it["nodes"].to_string())
        + &line("---", &|_| "---".into())
        + &String::from_iter(rows)
}

/// Draws the SVG. The x axis of each panel is the number of nodes, on a logarithmic scale.
pub(crate) fn draw(sizes: &[Figures]) -> String {
    let across = Vec::from_iter(sizes.iter().map(|it| (it["nodes"] as f64).log10()));
    let span = (across[across.len() - 1] - across[0]).max(1.0);
    let panel = |(at, row): (usize, usize)| {
        let most = sizes.iter().map(|it| value(row, it)).fold(f64::MIN_POSITIVE, f64::max);
        let floor = HEIGHT - 30.0;
        let mut line = String::new();
        let mut marks = String::new();
        for (figures, log) in sizes.iter().zip(&across) {
            let x = 50.0 + (WIDTH - 100.0) * (log - across[0]) / span;
            let value = value(row, figures);
            let y = floor - (floor - 50.0) * value / most;
            line += &format!("{x:.0},{y:.0} ");
            marks += &format!(
                r##"<circle cx="{x:.0}" cy="{y:.0}" r="3" fill="#5b3fd0"/><text x="{x:.0}" y="{:.0}">{}</text><text x="{x:.0}" y="{}" fill="#666">{} nodes</text>"##,
                y - 8.0,
                formatted(value),
                floor + 16.0,
                figures["nodes"],
            );
        }
        format!(
            r##"<g transform="translate({},{})"><text x="{}" y="20" font-weight="bold">{}</text><path d="M30 {floor}H{}" stroke="#b4b4bc"/><polyline points="{line}" fill="none" stroke="#5b3fd0"/>{marks}</g>
"##,
            WIDTH * (at % 2) as f64,
            HEIGHT * (at / 2) as f64,
            WIDTH / 2.0,
            ROWS[row].0,
            WIDTH - 30.0,
        )
    };
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="12" text-anchor="middle">
<rect width="100%" height="100%" fill="white"/>
{}</svg>
"#,
        2.0 * WIDTH,
        2.0 * HEIGHT,
        String::from_iter(PANELS.into_iter().enumerate().map(panel)),
    )
}
