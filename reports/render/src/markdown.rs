//! `summary.md`, which also goes to `$GITHUB_STEP_SUMMARY`.

use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::words::counted;

use crate::coverage::{gap_lines, seen_line};
use crate::outcome::{
    FIGURE_HEADINGS, Outcome, checks_not_run, closing_line, failures_first, figures, grouped,
    left_out, problems,
};
use crate::text::{printable, printable_lines, shorten};

/// GitHub drops a summary of more than 1 MiB.
const MAX_BYTES: usize = 900_000;
const MAX_TEXT_LENGTH: usize = 2_000;
const PAIRS_SHOWN: usize = 500;
const FINDINGS_SHOWN: usize = 5;

/// The verdicts with failures on top, then what was found. Always under 1 MB.
pub fn markdown_summary(result: &JudgedRun) -> String {
    let pairs: Vec<&JudgedPair> = failures_first(result).into_iter().map(|it| it.1).collect();
    let mut blocks = vec![
        format!("## parity: {}\n\n", Outcome::of_run(result).label()),
        format!("{}\n\n", escape(&closing_line(result))),
    ];
    blocks.extend(verdict_table(&pairs));
    blocks.extend(pairs.iter().filter_map(|pair| details(pair)));
    blocks.extend(notes(&pairs));
    blocks.extend(layouts_left_out(result));

    let mut summary = String::new();
    for block in blocks {
        if summary.len() + block.len() > MAX_BYTES {
            summary.push_str("\nCut short here: `report.html` has the rest.\n");
            break;
        }
        summary.push_str(&block);
    }
    summary
}

fn verdict_table(pairs: &[&JudgedPair]) -> Vec<String> {
    let headings =
        [&["result", "scenario", "pair"][..], &FIGURE_HEADINGS, &["steps seen", "not run"]]
            .concat();
    let mut lines = vec![table_head(&headings)];
    for pair in pairs.iter().take(PAIRS_SHOWN) {
        let outcome = Outcome::of(pair);
        let mut cells = vec![label(outcome), escape(&pair.scenario), escape(&pair.name)];
        cells.extend(figures(pair).map(|figure| escape(&figure)));
        if outcome.was_judged() {
            cells.push(escape(&seen_line(pair).unwrap_or_default()));
            cells.push(checks_not_run(pair).join(", "));
        } else {
            cells.extend([String::new(), "all".into()]);
        }
        lines.push(table_row(&cells));
    }
    if pairs.len() > PAIRS_SHOWN {
        let rest = counted(pairs.len() - PAIRS_SHOWN, "more pair");
        lines.push(format!("\n`report.html` has {rest}.\n"));
    }
    lines
}

fn details(pair: &JudgedPair) -> Option<String> {
    let items: Vec<String> =
        problems(pair, FINDINGS_SHOWN).iter().map(|it| format!("- {}\n", escape(it))).collect();
    if items.is_empty() {
        return None;
    }
    let name = escape(&format!("{}: {}", pair.scenario, pair.name));
    let rerun = match pair.rerun.as_str() {
        "" => String::new(),
        command => format!("\n<pre>{}</pre>\n", escape_html(&printable(command))),
    };
    Some(format!("\n### {} {name}\n\n{}{rerun}", Outcome::of(pair).label(), items.concat()))
}

/// Each note once, however many pairs share it.
fn notes(pairs: &[&JudgedPair]) -> Vec<String> {
    let mut owned = Vec::new();
    for pair in pairs {
        let notes = pair.notes.iter().cloned().chain(gap_lines(pair));
        owned.extend(notes.map(|note| (note, pair.name.as_str())));
    }
    let items = grouped(owned).into_iter().map(|(note, names)| match names[..] {
        [name] => format!("- For {}: {}\n", escape(name), escape(&note)),
        _ => format!("- For {} pairs: {}\n", names.len(), escape(&note)),
    });
    section("Notes", items.collect())
}

fn layouts_left_out(result: &JudgedRun) -> Vec<String> {
    let items = left_out(result).into_iter().map(|(reason, layouts)| {
        let count = counted(layouts.len(), "layout");
        format!("- {count} ({}): {}\n", escape(&layouts.join(", ")), escape(reason))
    });
    section("Left out", items.collect())
}

fn section(heading: &str, mut items: Vec<String>) -> Vec<String> {
    if !items.is_empty() {
        items.insert(0, format!("\n### {heading}\n\n"));
    }
    items
}

pub(crate) fn label(outcome: Outcome) -> String {
    match outcome {
        Outcome::Fail | Outcome::Error => format!("**{}**", outcome.label()),
        Outcome::Pass | Outcome::Skip => outcome.label().to_owned(),
    }
}

pub(crate) fn table_head(headings: &[&str]) -> String {
    let cells: Vec<String> = headings.iter().copied().map(escape).collect();
    format!("{}|{}\n", table_row(&cells), "---|".repeat(cells.len()))
}

/// The cells must be escaped already.
pub(crate) fn table_row(cells: &[String]) -> String {
    format!("| {} |\n", cells.join(" | "))
}

/// Text that stays text in a table cell, or anywhere after the start of a line.
pub(crate) fn escape(text: &str) -> String {
    let text = escape_html(&printable_lines(&shorten(text, MAX_TEXT_LENGTH)));
    let chars: Vec<char> = text.chars().collect();
    let in_word = |index: usize| chars.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &c) in chars.iter().enumerate() {
        match c {
            '\n' => escaped.push_str("<br>"),
            // Inside a word an underscore is no markup, and names read better unescaped.
            '_' if index > 0 && in_word(index - 1) && in_word(index + 1) => escaped.push(c),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => escaped.extend(['\\', c]),
            _ => escaped.push(c),
        }
    }
    escaped
}

fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_a_name_stays_text() {
        assert_eq!(escape("a|b <i> [x](y) _z_"), r"a\|b &lt;i&gt; \[x\](y) \_z\_");
        assert_eq!(escape("ddp_vs_fsdp\nnext"), "ddp_vs_fsdp<br>next");
    }
}
