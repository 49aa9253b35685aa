//! Llama and DeepSeek-V3, written once as single-device maths over layer ops that own their
//! backwards. A rank supplies its slices of the weights and its [`Peers`]; nothing here knows a
//! device, a transport or a scenario.

mod exchange;
mod graph;
mod label;
mod microbatch;
mod models;
mod numerics;
mod ops;
mod rank;

pub use exchange::{Exchange, Rows};
pub use graph::{Pass, Tape};
pub use label::ActivationLabel;
pub use microbatch::{Microbatch, context_positions};
pub use models::Model;
pub use numerics::Numerics;
pub use ops::TokenLosses;
pub use rank::{Across, Collective, Failure, Observer, Peers, Place, Slot, Tap};
