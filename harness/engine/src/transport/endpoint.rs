//! A rank's end of any transport. It alone writes the trace, from what it sees the rank do, and it
//! keeps each result back until that is waited for.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::time::Instant;

use parity_kernels::{DType, Tensor};
use parity_nn::{Collective, Failure};
use parity_schema::collective::{Dtype, Event, Phase, Wait};

use super::{CallSignature, Transport, any_order};
use crate::call::{Call, Scope};
use crate::mesh::Mesh;
use crate::units::Role;

pub(crate) struct Endpoint<'a> {
    mesh: Mesh,
    transport: &'a dyn Transport,
    scope: Cell<Scope>,
    events: RefCell<Vec<Event>>,
    opened: Instant,
}

/// A collective that has been issued.
#[must_use]
pub(crate) struct Work<'a> {
    trace: &'a RefCell<Vec<Event>>,
    /// Its own, in the trace.
    events: Range<usize>,
    output: Tensor,
    has_arrived: bool,
    was_read: bool,
}

impl Work<'_> {
    pub(crate) fn wait(&mut self) {
        if self.has_arrived {
            return;
        }
        self.has_arrived = true;
        for event in &mut self.trace.borrow_mut()[self.events.clone()] {
            event.wait = if self.was_read { Wait::ReadEarly } else { Wait::Waited };
        }
    }

    /// What its buffer holds now: zeros, until it has been waited for.
    pub(crate) fn result(&mut self) -> Tensor {
        self.was_read = true;
        if self.has_arrived {
            return self.output.clone();
        }
        self.output.device().zeros(self.output.shape(), self.output.dtype())
    }
}

fn traced_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bf16 => Dtype::Bf16,
        DType::F16 => Dtype::Fp16,
        DType::F32 => Dtype::Fp32,
        DType::F64 => Dtype::Fp64,
        DType::I64 | DType::Grid { .. } => Dtype::Int64,
    }
}

impl<'a> Endpoint<'a> {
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

    fn exchange(&self, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        let Scope { phase, unit } = self.scope();
        // The two ends of a message are in different phases and units.
        let purpose = if call.messages.is_some() {
            format!("exchange over {} of {}", call.axis, call.label)
        } else {
            let unit = unit.map_or_else(String::new, |unit| format!(" in {}", unit.name()));
            format!("{phase} {} over {} of {}{unit}", call.kind(), call.axis, call.label)
        };
        let run = |collective: &Collective, x: Tensor| {
            let group = self.mesh.group(call.axis);
            let signature = CallSignature::new(group, purpose.clone(), collective, &x);
            self.transport.run(signature, collective, x)
        };
        if call.is_ordered {
            return run(&call.collective, x);
        }
        any_order::reduce(&call.collective, self.mesh.place(call.axis), x, run)
    }

    /// Ranks meet here, so that one which never waits leaves no other waiting.
    pub(crate) fn issue(&self, call: &Call, x: Tensor) -> Result<Work<'_>, Failure> {
        let microseconds = || self.opened.elapsed().as_secs_f64() * 1e6;
        let Scope { phase, unit } = self.scope();
        let start_us = microseconds();
        let sent = x.len();
        let output = self.exchange(call, x)?;
        let elements = match call.collective {
            Collective::AllGather => output.len(),
            _ => sent,
        };
        let event = |(phase, kind)| Event {
            phase,
            kind,
            axis: call.axis,
            dtype: traced_type(output.dtype()),
            elements: call.elements.unwrap_or(elements) as u64,
            unit: unit.map_or_else(String::new, Role::name),
            payload: call.payload,
            wait: Wait::Never,
            start_us,
            duration_us: microseconds() - start_us,
        };
        let mut trace = self.events.borrow_mut();
        let first = trace.len();
        let traced = call.messages.clone().unwrap_or_else(|| vec![(phase, call.kind())]);
        trace.extend(traced.into_iter().map(event));
        let events = first..trace.len();
        Ok(Work { trace: &self.events, events, output, has_arrived: false, was_read: false })
    }

    pub(crate) fn issue_and_wait(&self, call: &Call, x: Tensor) -> Result<Tensor, Failure> {
        let mut work = self.issue(call, x)?;
        work.wait();
        Ok(work.result())
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.events.take()
    }
}

#[cfg(test)]
mod tests {
    use parity_kernels::{Device, Reduce};
    use parity_schema::collective::{Axis, Payload};

    use super::*;
    use crate::label::Label;

    struct Doubling;

    impl Transport for Doubling {
        fn run(&self, _: CallSignature, _: &Collective, x: Tensor) -> Result<Tensor, Failure> {
            Ok(x.plus(&x))
        }
    }

    /// What `use_it` reads of an all-reduce of 3, and what the trace says of its wait.
    fn outcome(use_it: fn(Work) -> Tensor) -> (f32, Wait) {
        let endpoint = Endpoint::new(Mesh { layout: "ddp2".parse().unwrap(), rank: 0 }, &Doubling);
        let sum = Collective::AllReduce(Reduce::Sum);
        let call = Call::new(Axis::Ddp, sum, Payload::Gradients, Label::Gradients);
        let read = use_it(endpoint.issue(&call, Device::cpu().from_f32(&[3.0], [1, 1])).unwrap());
        (read.to_f32().unwrap()[0], endpoint.take_events()[0].wait)
    }

    #[test]
    fn a_result_is_valid_only_once_it_is_waited_for() {
        let in_order = |mut work: Work| {
            work.wait();
            work.result()
        };
        let too_early = |mut work: Work| {
            let read = work.result();
            work.wait();
            read
        };
        assert_eq!(outcome(in_order), (6.0, Wait::Waited));
        assert_eq!(outcome(too_early), (0.0, Wait::ReadEarly));
        assert_eq!(outcome(|mut work| work.result()), (0.0, Wait::Never));
    }
}
