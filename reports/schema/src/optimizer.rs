//! The optimizers whose rule is known, and the state that they keep.

use crate::names::named_enum;

named_enum! {
    /// An optimizer that an arm's updates can be held to.
    Optimizer {
        /// PyTorch's AdamW, with the settings of the scenario's `[train]`.
        AdamW = "adamw",
    }
}

named_enum! {
    /// One of the tensors that training keeps for each parameter, named as PyTorch names it.
    StateSlot {
        /// The master weight.
        Weight = "weight",
        /// AdamW's running mean of the gradient.
        ExpAvg = "exp_avg",
        /// AdamW's running mean of the squared gradient.
        ExpAvgSq = "exp_avg_sq",
    }
}

/// One value for each slot of a parameter that AdamW trains.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AdamWState<T> {
    /// The master weight.
    pub weight: T,
    /// The running mean of the gradient.
    pub exp_avg: T,
    /// The running mean of the squared gradient.
    pub exp_avg_sq: T,
}

impl<T> AdamWState<T> {
    /// The value in one slot.
    pub fn slot(&self, slot: StateSlot) -> &T {
        match slot {
            StateSlot::Weight => &self.weight,
            StateSlot::ExpAvg => &self.exp_avg,
            StateSlot::ExpAvgSq => &self.exp_avg_sq,
        }
    }

    /// The value in one slot, to change.
    pub fn slot_mut(&mut self, slot: StateSlot) -> &mut T {
        match slot {
            StateSlot::Weight => &mut self.weight,
            StateSlot::ExpAvg => &mut self.exp_avg,
            StateSlot::ExpAvgSq => &mut self.exp_avg_sq,
        }
    }

    /// What `view` makes of each slot.
    pub fn map<'a, U>(&'a self, mut view: impl FnMut(&'a T) -> U) -> AdamWState<U> {
        AdamWState {
            weight: view(&self.weight),
            exp_avg: view(&self.exp_avg),
            exp_avg_sq: view(&self.exp_avg_sq),
        }
    }
}
