//! Holds one trace to what its layout owes whatever the model and the bucketing.

mod dtypes;
mod fsdp;
mod kinds;
mod owed;
mod sizes;
mod traffic;
mod zero;

use parity_schema::arm::{Strategy, Zero};
use parity_schema::collective::Trace;
use parity_schema::result::Finding;

pub use self::sizes::hold_to_gradient_size;
pub(crate) use self::sizes::reduced_elements;
use self::traffic::Traffic;
use self::zero::{hold_to_zero, without_zero};
use super::finding;

/// Reports the calls that the layout owes and the trace lacks, the calls that it cannot explain
/// and, with `check_dtypes`, weights and gradients that travel in another precision.
pub fn hold_to_layout(trace: &Trace, strategy: &Strategy, check_dtypes: bool) -> Vec<Finding> {
    let layout = strategy.layout;
    if trace.events.is_empty() && layout.ranks() > 1 {
        let message = format!(
            "the trace shows no collective, and {layout} cannot train without them: profile a \
             whole training step, with `ProfilerActivity.CPU`"
        );
        return vec![finding(trace, message)];
    }
    let traffic = Traffic::new(trace, layout);
    let mut messages = fsdp::differences(&traffic, strategy);
    messages.extend(owed::missing_calls(&traffic));
    messages.extend(kinds::unexplained(&traffic));
    if check_dtypes {
        messages.extend(dtypes::mismatches(&traffic, strategy));
    }
    messages.into_iter().map(|message| finding(trace, message)).collect()
}

/// All that is declared of a run: [`hold_to_layout`] under a stage of ZeRO, and
/// [`hold_to_gradient_size`] if the number of `gradient_elements` is known.
pub fn hold_to_strategy(
    trace: &Trace,
    strategy: &Strategy,
    zero: Zero,
    check_dtypes: bool,
    gradient_elements: Option<u64>,
) -> Vec<Finding> {
    let plain = without_zero(trace, strategy, zero);
    let mut findings = hold_to_layout(&plain, strategy, check_dtypes);
    findings.extend(hold_to_zero(trace, zero));
    if let Some(elements) = gradient_elements {
        findings.extend(hold_to_gradient_size(&plain, strategy.layout, elements));
    }
    findings
}
