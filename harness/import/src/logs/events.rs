//! TensorBoard event files: checksummed records, each a protobuf `Event`.

use std::io::Read;

use half::{bf16, f16};
use prost::Message;

use super::collector::{Collector, Reading};
use super::error::Problem;
use super::limits;
use super::names::RUN_SEPARATOR;
use super::number::Number;

pub(super) const FORMAT: &str = "TensorBoard events";

/// A record's length and the checksum of that.
const HEADER_BYTES: u64 = 12;
const CHECKSUM_BYTES: u64 = 4;

#[derive(Clone, PartialEq, Message)]
struct Event {
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Clone, PartialEq, Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(bytes = "vec", tag = "1")]
    name: Vec<u8>,
    #[prost(float, optional, tag = "2")]
    simple: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
}

#[derive(Clone, PartialEq, Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(bytes = "vec", tag = "4")]
    content: Vec<u8>,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    doubles: Vec<f64>,
    #[prost(int32, repeated, tag = "13")]
    halves: Vec<i32>,
}

impl Tensor {
    /// `None` unless it holds one float.
    fn scalar(&self) -> Option<f64> {
        const FLOAT: i32 = 1;
        const DOUBLE: i32 = 2;
        const BFLOAT16: i32 = 14;
        const HALF: i32 = 19;
        let content = self.content.as_slice();
        let half_bits = match self.halves[..] {
            [bits] => Some(bits as u16),
            _ => content.try_into().ok().map(u16::from_le_bytes),
        };
        match (self.dtype, self.floats.as_slice(), self.doubles.as_slice()) {
            (FLOAT, &[value], _) => Some(f64::from(value)),
            (FLOAT, _, _) => content.try_into().ok().map(f32::from_le_bytes).map(f64::from),
            (DOUBLE, _, &[value]) => Some(value),
            (DOUBLE, _, _) => content.try_into().ok().map(f64::from_le_bytes),
            (BFLOAT16, _, _) => half_bits.map(|bits| bf16::from_bits(bits).to_f64()),
            (HALF, _, _) => half_bits.map(|bits| f16::from_bits(bits).to_f64()),
            _ => None,
        }
    }
}

pub(super) fn starts_a_record(bytes: &[u8]) -> bool {
    bytes.get(..HEADER_BYTES as usize).and_then(verified).is_some()
}

/// The bytes before a closing checksum, if that is theirs.
fn verified(bytes: &[u8]) -> Option<&[u8]> {
    let (data, stored) = bytes.split_last_chunk::<4>()?;
    let masked = crc32c::crc32c(data).rotate_right(15).wrapping_add(0xa282_ead8);
    (masked == u32::from_le_bytes(*stored)).then_some(data)
}

/// Tags are named `run - tag`, unless `run` is empty.
pub(super) fn read(mut input: impl Read, run: &str, log: &mut Collector) -> Result<(), Problem> {
    let prefix = if run.is_empty() { String::new() } else { format!("{run}{RUN_SEPARATOR}") };
    let mut buffer = Vec::new();
    for record in 1_u64.. {
        let damaged =
            || Problem::malformed(format!("event {record} is damaged; copy the file again"));
        if !fill(&mut input, &mut buffer, HEADER_BYTES)? {
            if buffer.is_empty() {
                return Ok(());
            }
            break;
        }
        let length =
            verified(&buffer).and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes);
        let length = length.ok_or_else(damaged)?;
        if length > limits::EVENT_BYTES {
            return Err(Problem::over_limit(format!(
                "event {record} has {length} bytes, past the limit of {} MiB; export the loss as CSV",
                limits::EVENT_BYTES >> 20
            )));
        }
        if !fill(&mut input, &mut buffer, length + CHECKSUM_BYTES)? {
            break;
        }
        let event =
            verified(&buffer).and_then(|data| Event::decode(data).ok()).ok_or_else(damaged)?;
        for entry in event.summary.iter().flat_map(|summary| &summary.entries) {
            let value = entry.simple.map(f64::from).or_else(|| entry.tensor.as_ref()?.scalar());
            if let Some(value) = value {
                let column = log.column(&[prefix.as_bytes(), entry.name.as_slice()].concat())?;
                log.add_one(column, Some(event.step), Reading::Number(Number::exact(value)))?;
            }
        }
    }
    log.warnings.push("left out a file's last event, which is cut short".to_owned());
    Ok(())
}

/// Returns false if the input ended first.
fn fill(input: &mut impl Read, buffer: &mut Vec<u8>, length: u64) -> Result<bool, Problem> {
    buffer.clear();
    Ok(Read::take(input, length).read_to_end(buffer)? as u64 == length)
}
