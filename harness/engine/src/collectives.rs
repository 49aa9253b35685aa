//! A rank's collectives. Each is issued here, traced, and then waited for.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use parity_kernels::{DType, Tensor};
use parity_nn::{Collective, Failure};
use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Wait};

use crate::label::Label;
use crate::mesh::Mesh;
use crate::transport::{CallSignature, Transport};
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
}

impl Call {
    pub(crate) fn new(axis: Axis, collective: Collective, payload: Payload, label: Label) -> Self {
        Self { axis, collective, payload, label, elements: None, messages: None }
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

/// A collective that has been issued.
#[must_use]
pub(crate) struct Handle {
    events: Range<usize>,
    output: Tensor,
}

impl Handle {
    /// The output, with nothing to order its use after the collective.
    pub(crate) fn abandon(self) -> Tensor {
        self.output
    }
}

/// What calls are traced under.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    pub(crate) phase: Phase,
    pub(crate) unit: Option<Role>,
}

pub(crate) struct Collectives<'a> {
    pub(crate) mesh: Mesh,
    transport: &'a dyn Transport,
    scope: Cell<Scope>,
    events: RefCell<Vec<Event>>,
    opened: Instant,
}

impl<'a> Collectives<'a> {
    pub(crate) fn new(mesh: Mesh, transport: &'a dyn Transport) -> Self {
        let scope = Cell::new(Scope { phase: Phase::Forward, unit: None });
        let opened = Instant::now();
        Self { mesh, transport, scope, events: RefCell::default(), opened }
    }

    pub(crate) fn enter(&self, phase: Phase, unit: Option<Role>) {
        self.scope.set(Scope { phase, unit });
    }

    pub(crate) fn scope(&self) -> Scope {
        self.scope.get()
    }

    /// Runs a call and leaves no trace of it.
    pub(crate) fn untraced(&self, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        let group = self.mesh.group(call.axis);
        let Scope { phase, unit } = self.scope();
        // The two ends of a message are in different phases and units.
        let purpose = if call.messages.is_some() {
            format!("exchange over {} of {}", call.axis, call.label)
        } else {
            let unit = unit.map_or_else(String::new, |unit| format!(" in {}", unit.name()));
            format!("{phase} {} over {} of {}{unit}", call.kind(), call.axis, call.label)
        };
        let signature = CallSignature::new(group, purpose, &call.collective, &x);
        self.transport.run(signature, &call.collective, x)
    }

    pub(crate) fn issue(&self, call: &Call, x: Tensor) -> Result<Handle, Failure> {
        let microseconds = || self.opened.elapsed().as_secs_f64() * 1e6;
        let Scope { phase, unit } = self.scope();
        let start_us = microseconds();
        let sent = x.len();
        let output = self.untraced(call, x)?;
        let elements = match call.collective {
            Collective::AllGather => output.len(),
            _ => sent,
        };
        let event = |(phase, kind)| Event {
            phase,
            kind,
            axis: call.axis,
            dtype: match output.dtype() {
                DType::Bf16 => Dtype::Bf16,
                DType::F32 => Dtype::Fp32,
                DType::F64 => Dtype::Fp64,
                DType::I64 | DType::Grid { .. } => Dtype::Int64,
            },
            elements: call.elements.unwrap_or(elements) as u64,
            unit: unit.map_or_else(String::new, Role::name),
            payload: call.payload,
            wait: Wait::Never,
            start_us,
            duration_us: microseconds() - start_us,
        };
        let mut events = self.events.borrow_mut();
        let first = events.len();
        let traced = call.messages.clone().unwrap_or_else(|| vec![(phase, call.kind())]);
        events.extend(traced.into_iter().map(event));
        Ok(Handle { events: first..events.len(), output })
    }

    pub(crate) fn wait(&self, handle: Handle) -> Tensor {
        for event in &mut self.events.borrow_mut()[handle.events] {
            if event.wait == Wait::Never {
                event.wait = Wait::Waited;
            }
        }
        handle.output
    }

    /// What the output's buffer holds before the wait: nothing has arrived.
    pub(crate) fn read_early(&self, handle: &Handle) -> Tensor {
        for event in &mut self.events.borrow_mut()[handle.events.clone()] {
            event.wait = Wait::ReadEarly;
        }
        handle.output.device().zeros(handle.output.shape(), handle.output.dtype())
    }

    pub(crate) fn issue_and_wait(&self, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        Ok(self.wait(self.issue(call, x)?))
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.events.take()
    }
}
