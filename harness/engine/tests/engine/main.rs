//! The engine against PyTorch's answers, and against itself.

mod bitwise;
mod case;
mod exact;
mod observed;
mod reference;
mod workers;
