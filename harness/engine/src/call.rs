//! A collective, as a rank asks for it.

use parity_nn::Collective;
use parity_schema::collective::{Axis, Kind, Payload, Phase};

use crate::label::Label;
use crate::units::Role;

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) axis: Axis,
    pub(crate) collective: Collective,
    pub(crate) payload: Payload,
    pub(crate) label: Label,
    /// The size to trace, where the tensor is padded.
    pub(crate) elements: Option<usize>,
    /// Where the collective only carries messages: this rank's sends and receives.
    pub(crate) messages: Option<Vec<(Phase, Kind)>>,
    /// Whether a sum must take its terms in a fixed order.
    pub(crate) is_ordered: bool,
}

impl Call {
    pub(crate) fn new(axis: Axis, collective: Collective, payload: Payload, label: Label) -> Self {
        Self { axis, collective, payload, label, elements: None, messages: None, is_ordered: true }
    }

    pub(crate) fn kind(&self) -> Kind {
        match self.collective {
            Collective::AllReduce(_) => Kind::AllReduce,
            Collective::AllGather => Kind::AllGather,
            Collective::ReduceScatter => Kind::ReduceScatter,
            Collective::AllToAll { .. } => Kind::AllToAll,
            Collective::Broadcast { .. } => Kind::Broadcast,
        }
    }
}

/// What calls are traced under.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub(crate) phase: Phase,
    pub(crate) unit: Option<Role>,
}
