//! Pairs of closures, on burn's CPU backend.

mod approximate;
mod learner;
mod pairs;
mod state;
mod support;
