//! `losses.csv`: a row for each pair and step.

use parity_schema::judged::JudgedRun;

use crate::RenderError;
use crate::numbers::exact;
use crate::steps::step_rows;
use crate::text::printable;

const HEADINGS: [&str; 8] = [
    "scenario",
    "pair",
    "step",
    "baseline_loss",
    "candidate_loss",
    "loss_gap",
    "baseline_grad_norm",
    "candidate_grad_norm",
];

pub(crate) fn losses_csv(result: &JudgedRun) -> Result<Vec<u8>, RenderError> {
    let failed = |cause: csv::Error| RenderError::encoding("CSV", cause);
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(HEADINGS).map_err(failed)?;
    for pair in &result.pairs {
        let names = [text_cell(&pair.scenario), text_cell(&pair.name)];
        for row in step_rows(pair) {
            let step = row.step.to_string();
            let values =
                [row.loss[0], row.loss[1], row.loss_gap(), row.grad_norm[0], row.grad_norm[1]]
                    .map(|value| value.map(exact).unwrap_or_default());
            writer.write_record(names.iter().chain([&step]).chain(&values)).map_err(failed)?;
        }
    }
    writer.into_inner().map_err(|cause| RenderError::encoding("CSV", cause))
}

/// A leading apostrophe keeps a spreadsheet from running the cell as a formula.
fn text_cell(text: &str) -> String {
    let text = printable(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}
