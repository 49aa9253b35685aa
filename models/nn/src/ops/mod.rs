//! The layer ops. Each computes with kernels and records its own backward.

mod attention;
mod experts;
mod linear;
mod loss;
mod norm;
mod parallel;
mod positions;
mod router;
mod rows;
mod token_wise;

pub use self::loss::TokenLosses;
pub(crate) use self::positions::Positions;
pub(crate) use self::router::Router;
