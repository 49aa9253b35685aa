//! Traces in the Chrome trace format, which Perfetto opens.

use std::collections::BTreeMap;

use parity_schema::collective::Trace;
use serde_json::json;

/// A process for each rank, and a complete (`X`) event for each call.
pub fn chrome_trace(traces: &[Trace]) -> String {
    let mut events = Vec::new();
    let mut lanes_by_rank: BTreeMap<usize, Lanes> = BTreeMap::new();
    for trace in traces {
        let lanes = lanes_by_rank.entry(trace.rank).or_default();
        for event in &trace.events {
            let start = finite(event.start_us);
            let duration = finite(event.duration_us).max(0.0);
            let lane = lanes.assign(start, start + duration);
            events.push(json!({
                "ph": "X",
                "cat": "parity",
                "name": event.kind.name(),
                "pid": trace.rank,
                "tid": lane,
                "ts": start,
                "dur": duration,
                "args": {
                    "rank": trace.rank,
                    "step": trace.step,
                    "phase": event.phase.name(),
                    "kind": event.kind.name(),
                    "axis": event.axis.name(),
                    "dtype": event.dtype.name(),
                    "elements": event.elements,
                    "unit": event.unit,
                    "payload": event.payload.name(),
                    "wait": event.wait.name(),
                },
            }));
        }
    }
    for rank in lanes_by_rank.into_keys() {
        let name = format!("rank {rank}");
        events.push(
            json!({ "ph": "M", "name": "process_name", "pid": rank, "args": { "name": name } }),
        );
    }
    let ranks = traces.iter().map(|trace| trace.rank + 1).max();
    format!("{}\n", json!({ "distributedInfo": { "world_size": ranks }, "traceEvents": events }))
}

/// Perfetto drops events that overlap on one thread, so calls in flight together get a lane each.
#[derive(Default)]
struct Lanes {
    busy_until: Vec<f64>,
}

impl Lanes {
    fn assign(&mut self, start: f64, end: f64) -> usize {
        if let Some(lane) = self.busy_until.iter().position(|&until| until <= start) {
            self.busy_until[lane] = end;
            return lane;
        }
        self.busy_until.push(end);
        self.busy_until.len() - 1
    }
}

/// JSON has no NaN.
fn finite(microseconds: f64) -> f64 {
    if microseconds.is_finite() { microseconds } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Wait};
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_rank_is_a_process_and_overlapping_calls_get_their_own_lanes() {
        let event = |start_us: f64| Event {
            phase: Phase::Forward,
            kind: Kind::AllGather,
            axis: Axis::Fsdp,
            dtype: Dtype::Bf16,
            elements: 64,
            unit: "layer 0".to_owned(),
            payload: Payload::Weights,
            wait: Wait::Waited,
            start_us,
            duration_us: 10.0,
        };
        let trace = Trace { rank: 3, step: Some(1), events: [0.0, 5.0, 12.0].map(event).to_vec() };
        let document: Value = serde_json::from_str(&chrome_trace(&[trace])).unwrap();
        let events = &document["traceEvents"];
        assert_eq!(events[0]["name"], "all_gather");
        assert_eq!(events[0]["pid"], 3);
        assert_eq!(events[0]["args"]["unit"], "layer 0");
        assert_eq!([0_usize, 1, 2].map(|it| events[it]["tid"].as_u64().unwrap()), [0, 1, 0]);
        assert_eq!(events[3]["args"]["name"], "rank 3");
    }
}
