//! Holds one trace to what its layout owes whatever the model and the bucketing.

mod dtypes;
mod fsdp;
mod kinds;
mod owed;
mod sizes;
mod traffic;
mod zero;

use parity_schema::arm::Strategy;
use parity_schema::collective::Trace;
use parity_schema::result::Finding;

pub use self::sizes::hold_to_gradient_size;
pub(crate) use self::sizes::reduced_elements;
use self::traffic::Traffic;
pub(crate) use self::zero::{hold_to_zero, without_zero};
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
