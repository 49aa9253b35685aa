//! Runs a model's ops, each of which owns its backward. The families that list those ops are in
//! `parity-spec`. A rank supplies its slices of the weights and its [`Peers`]; nothing here knows a
//! device, a transport or a scenario.

mod exchange;
mod graph;
mod microbatch;
mod model;
mod numerics;
mod ops;
mod rank;

pub use exchange::{Exchange, Rows};
pub use graph::{Pass, Tape};
pub use microbatch::{Microbatch, context_positions};
pub use model::Model;
pub use numerics::Numerics;
pub use ops::TokenLosses;
pub use parity_spec::ActivationLabel;
pub use rank::{Across, Collective, Failure, Observer, Peers, Place, Slot, Tap};
