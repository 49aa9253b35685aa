//! The layer ops. Each computes with kernels and records its own backward.

mod attention;
mod experts;
mod linear;
mod loss;
mod parallel;
mod router;
mod rows;
mod token_wise;

pub use self::loss::TokenLosses;
pub(crate) use self::token_wise::Rotary;
