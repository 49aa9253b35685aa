//! The verdict table on standard output.

use std::collections::BTreeMap;

use anstyle::{AnsiColor, Style};
use parity_schema::judged::{JudgedPair, JudgedRun};
use parity_schema::result::Check;
use parity_schema::words::counted;

use crate::columns::aligned;
use crate::outcome::{
    FIGURE_HEADINGS, Outcome, SEEN, by_scenario, checks_not_run, closing_line, figures, grouped,
    left_out, problems, remarks,
};
use crate::text::{printable, printable_lines};

const FINDINGS_SHOWN: usize = 3;
const LAYOUTS_SHOWN: usize = 8;
/// Lines up with a pair's name, which follows its outcome.
const INDENT: &str = "         ";
pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();

/// A table of verdicts for each scenario, and a closing line. Coloured with ANSI escapes.
pub fn terminal_summary(result: &JudgedRun) -> String {
    let footnotes = shared_remarks(result);
    let numbers: BTreeMap<&str, usize> = footnotes.iter().map(String::as_str).zip(1..).collect();

    let mut paragraphs = Vec::new();
    for (scenario, pairs) in by_scenario(result) {
        paragraphs.push(scenario_table(scenario, &pairs, &numbers));
    }
    let numbered = footnotes.iter().zip(1_usize..);
    paragraphs.push(
        numbered.flat_map(|(text, number)| indented("", &format!("[{number}] {text}"))).collect(),
    );
    paragraphs.push(layouts_left_out(result));
    let closing = printable(&closing_line(result));
    paragraphs.push(vec![styled(style_of(Outcome::of_run(result)), &closing)]);

    paragraphs.retain(|lines| !lines.is_empty());
    let paragraphs: Vec<String> = paragraphs.iter().map(|lines| lines.join("\n")).collect();
    format!("{}\n", paragraphs.join("\n\n"))
}

/// Remarks that several pairs share, which are printed once as footnotes.
fn shared_remarks(result: &JudgedRun) -> Vec<String> {
    // What a pass is worth stays beside it.
    let all = result.pairs.iter().flat_map(remarks).filter(|remark| !remark.starts_with(SEEN));
    let all = all.map(|remark| (remark, ()));
    grouped(all).into_iter().filter(|(_, uses)| uses.len() > 1).map(|(remark, _)| remark).collect()
}

fn scenario_table(
    scenario: &str,
    pairs: &[&JudgedPair],
    footnotes: &BTreeMap<&str, usize>,
) -> Vec<String> {
    let headings = [&["pair"][..], &FIGURE_HEADINGS, &["checks run"]].concat();
    let mut rows: Vec<Vec<String>> = vec![headings.into_iter().map(String::from).collect()];
    rows.extend(pairs.iter().map(|pair| cells(pair, footnotes)));
    let mut table = aligned(&rows, None).into_iter();

    let mut lines = vec![styled(BOLD, &printable(scenario))];
    lines.extend(table.next().map(|heading| format!("{INDENT}{}", styled(DIM, &heading))));
    for (pair, row) in pairs.iter().zip(table) {
        let outcome = Outcome::of(pair);
        let label = styled(style_of(outcome), &format!("{:<5}", outcome.label()));
        lines.push(format!("  {label}  {row}"));
        let own = remarks(pair).into_iter().filter(|it| !footnotes.contains_key(it.as_str()));
        for text in problems(pair, FINDINGS_SHOWN).into_iter().chain(own) {
            lines.extend(indented(&format!("{INDENT}  "), &text));
        }
    }
    lines
}

fn cells(pair: &JudgedPair, footnotes: &BTreeMap<&str, usize>) -> Vec<String> {
    let marks: Vec<String> = remarks(pair)
        .iter()
        .filter_map(|remark| footnotes.get(remark.as_str()))
        .map(|number| format!(" [{number}]"))
        .collect();
    let all = Check::ALL.len();
    let mut cells = vec![printable(&pair.name)];
    cells.extend(figures(pair));
    cells.push(format!("{}/{all}{}", all - checks_not_run(pair).len(), marks.concat()));
    cells
}

fn layouts_left_out(result: &JudgedRun) -> Vec<String> {
    let mut lines = Vec::new();
    for (reason, layouts) in left_out(result) {
        let count = counted(layouts.len(), "layout");
        lines.extend(indented("", &format!("left out {count}: {reason}")));
        let shown = layouts[..layouts.len().min(LAYOUTS_SHOWN)].join(", ");
        let rest = if layouts.len() > LAYOUTS_SHOWN { ", ..." } else { "" };
        lines.push(format!("  {}{rest}", printable(&shown)));
    }
    lines
}

/// Later lines hang deeper, so that quoted text cannot pass for a row of the table.
pub(crate) fn indented(indent: &str, text: &str) -> Vec<String> {
    let text = printable_lines(text);
    let hang = |index: usize| if index == 0 { "" } else { "    " };
    text.lines().enumerate().map(|(index, line)| format!("{indent}{}{line}", hang(index))).collect()
}

pub(crate) fn styled(style: Style, text: &str) -> String {
    format!("{style}{text}{style:#}")
}

pub(crate) fn style_of(outcome: Outcome) -> Style {
    let colour = match outcome {
        Outcome::Pass => AnsiColor::Green,
        Outcome::Fail => AnsiColor::Red,
        Outcome::Error => AnsiColor::Magenta,
        Outcome::Skip => AnsiColor::Yellow,
    };
    colour.on_default().bold()
}
