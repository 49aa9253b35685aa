//! The judge alone, on records that are written by hand. Nothing here trains.

mod checks;
mod coverage;
mod goldens;
mod inside;
mod noise;
mod shadow;
mod standard;
mod support;
mod update;
mod verdict;
