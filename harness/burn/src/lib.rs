//! Makes a [burn](https://burn.dev) model an arm of `parity`, which tells rounding from a bug.
//!
//! Training takes two changes: [`record`] the model and its optimizer, and call [`backward`] on the
//! loss. [`saw`], [`tap`] and [`before_clip`] let more be checked. Outside a comparison they record
//! nothing, so they can stay in the code.
//!
//! Two ways of training are then compared by [`assert_parity`] or a [`Pair`] in a test, by
//! `parity compare`, or as the `[trainer]` arms of a scenario.
#![doc = include_str!("../../../docs/burn.md")]

mod backend;
mod error;
mod folder;
mod ledger;
mod optimizer;
mod outcome;
mod pair;
mod params;
mod pass;
mod plan;
mod run;
mod samples;
mod settings;
mod shadow;
mod untrained;

pub use approx;
pub use parity_schema::judged::JudgedPair;
pub use parity_schema::record::Curve;
pub use parity_schema::result::{Check, Verdict};
pub use parity_spec::HostTensor;

pub use self::error::Error;
pub use self::optimizer::{Recorded, before_clip, record, record_as};
pub use self::outcome::{Arm, Outcome};
pub use self::pair::{Pair, assert_parity};
pub use self::params::Names;
pub use self::pass::{backward, saw, tap};
pub use self::settings::Settings;
