//! Small logs made up in the shapes that trainers write, and ways to read them.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use parity_import::logs::{Log, LogError, LogErrorKind, LogOptions, read_log};

pub(crate) fn read_with(content: impl AsRef<[u8]>, options: &LogOptions) -> Result<Log, LogError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), content).unwrap();
    read_log(file.path(), options)
}

pub(crate) fn metric(name: &str) -> LogOptions {
    LogOptions { metric: Some(name.to_owned()), pattern: None }
}

pub(crate) fn pattern(regex: &str) -> LogOptions {
    LogOptions { metric: None, pattern: Some(regex.to_owned()) }
}

#[track_caller]
pub(crate) fn read(content: impl AsRef<[u8]>) -> Log {
    read_with(content, &LogOptions::default()).unwrap()
}

#[track_caller]
pub(crate) fn losses(content: &str, name: &str) -> Vec<f64> {
    read_with(content, &metric(name)).unwrap().curve.loss
}

#[track_caller]
pub(crate) fn assert_refused(content: impl AsRef<[u8]>, kind: LogErrorKind, words: &str) {
    let error = read_with(content, &LogOptions::default()).unwrap_err();
    assert!(error.kind == kind && error.to_string().contains(words), "{:?}: {error}", error.kind);
}

#[track_caller]
pub(crate) fn assert_warns(log: &Log, words: &str) {
    assert!(log.warnings.iter().any(|warning| warning.contains(words)), "{:?}", log.warnings);
}

pub(crate) fn console(points: &[(i64, f64)]) -> String {
    points.iter().map(|(step, loss)| format!("step: {step} loss: {loss:.4}\n")).collect()
}

pub(crate) fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// A protobuf `Event` with a `simple_value`, for a step below 128.
pub(crate) fn event(tag: &str, step: u8, value: f32) -> Vec<u8> {
    let field = |key: u8, body: &[u8]| [&[key, body.len() as u8][..], body].concat();
    let entry = [field(0x0a, tag.as_bytes()), vec![0x15], value.to_le_bytes().to_vec()].concat();
    [vec![0x10, step], field(0x2a, &field(0x0a, &entry))].concat()
}

/// An event with its length and checksums.
pub(crate) fn framed(event: &[u8]) -> Vec<u8> {
    let mut record = Vec::new();
    for part in [(event.len() as u64).to_le_bytes().to_vec(), event.to_vec()] {
        record.extend_from_slice(&part);
        let checksum = crc32c::crc32c(&part).rotate_right(15).wrapping_add(0xa282_ead8);
        record.extend_from_slice(&checksum.to_le_bytes());
    }
    record
}

pub(crate) fn events(tag: &str, points: &[(u8, f32)]) -> Vec<u8> {
    points.iter().flat_map(|&(step, value)| framed(&event(tag, step, value))).collect()
}

/// Each holds the losses 7.25 and 6.5 at steps 1 and 2: the format, the metric, the file.
pub(crate) const SHAPES: [(&str, &str, &str); 23] = [
    ("torchtitan golden", "loss (column 2)", "1 7.25\n2 6.5\n"),
    ("torchtitan golden", "loss", "# gpus: 2\n# step loss grad_norm\n1 7.25 3.0\n2 6.5 2.0\n"),
    (
        "torchtitan console log",
        "loss",
        "[rank0]:[titan] - \x1b[31mstep:  1  \x1b[32mloss:  7.25000  \x1b[38;2;1;2;3mgrad_norm:  3.0000  tps: 1,024\n\
         [rank0]:[titan] - validate step:  1  loss:  9.00000\n\
         [rank0]:[titan] - step:  2  loss:  6.50000  grad_norm:  2.0000  tps: 2,048\n",
    ),
    (
        "Megatron console log",
        "lm loss",
        " iteration 1/ 9 | consumed samples: 4 | lm loss: 7.250000E+00 | z_loss: 1.0E-01 | loss scale: 1.0 | grad norm: 3.000 | params norm: 80.1 |\n\
         validation loss at iteration 1 | lm loss value: 9.0E+00 |\n\
         iteration 2/ 9 | consumed samples: 8 | lm loss: 6.500000E+00 | z_loss: 1.0E-01 | loss scale: 1.0 | grad norm: 2.000 | params norm: 80.2 |\n",
    ),
    (
        "Megatron golden",
        "lm loss",
        r#"{"lm loss": {"values": {"0": "nan", "1": 7.25, "2": 6.5}}, "num-zeros": {"values": {"1": 4}}}"#,
    ),
    (
        "Megatron golden",
        "lm loss",
        r#"{"lm loss": {"start_step": 1, "step_interval": 1, "values": [7.25, 6.5]}, "timing": 0.5}"#,
    ),
    (
        "Hugging Face trainer state",
        "loss",
        r#"{"global_step": 2, "log_history": [{"epoch": 0.5, "loss": 7.25, "step": 1},
            {"eval_loss": 9.0, "step": 1}, {"epoch": 1.0, "loss": 6.5, "step": 2},
            {"step": 2, "train_loss": 6.875}]}"#,
    ),
    (
        "Hugging Face console log",
        "loss",
        " 50%|# | 1/2 [00:01<00:01]{'loss': '7.25', 'grad_norm': '3', 'epoch': '0.5'}\r\
         {'eval_loss': '9', 'epoch': '0.5'}\n{'loss': '6.5', 'grad_norm': '2', 'epoch': '1'}\n\
         {'train_runtime': '2', 'train_loss': '6.875', 'epoch': '1'}\n",
    ),
    ("TensorBoard CSV", "Value", "Wall time,Step,Value\n100.5,1,7.25\n101.5,2,6.5\n"),
    (
        "Weights & Biases CSV",
        "owl - train/loss",
        "\"Step\",\"owl - train/loss\",\"owl - train/loss__MAX\"\n\"1\",\"7.25\",\"8\"\n\"2\",\"6.5\",\"7\"",
    ),
    ("CSV", "train_loss", "epoch,step,train_loss,val_loss\n0,1,7.25,\n0,1,,9.0\n0,2,6.5,\n"),
    ("CSV", "loss", "step,split,loss\n1,train,7.25\n1,val,9.0\n2,train,6.5\n"),
    ("CSV", "loss", "step,tag,value\n1,loss,7.25\n1,lr,0.1\n2,loss,6.5\n"),
    (
        "JSON Lines",
        "train/loss",
        "{\"total_steps\": 9, \"step\": 1, \"train\": {\"loss\": 7.25}}\n{\"train\": {\"loss\": \"6.5\"}, \"step\": 2.0}\n",
    ),
    (
        "nanoGPT log",
        "loss",
        "step 1: train loss 8.0000, val loss 9.0000\niter 1: loss 7.2500, time 5.00ms\niter 2: loss 6.5000, time 5.00ms\n",
    ),
    ("llm.c log", "trl", "s:1 tel:9.0000\ns:1 trl:7.2500 norm:3.00\ns:2 trl:6.5000 norm:2.00\n"),
    (
        "llm.c log",
        "loss",
        "val loss 9.0\nstep 1/2 | loss 7.250000 (+nanz)| norm 3.0000 (+nanz)\nstep 2/2 | loss 6.500000 (+nanz)| norm 2.0000 (+nanz)\n",
    ),
    (
        "console log",
        "loss",
        "Epoch [1/1], Step [1/2], Loss: tensor(7.25)\nEpoch [1/1], Step [2/2], Loss: tensor(6.5)\n",
    ),
    (
        "console log",
        "loss",
        "Epoch 1 | iter 4 step 1 | loss train: 7.250, val: n/a | iter time: 5.00 ms (step)\n\
         Epoch 1 | iter 8 step 2 | loss train: 6.500, val: 9.000 | iter time: 5.00 ms (step)\n",
    ),
    (
        "console log",
        "loss",
        "mmengine - INFO - Iter(train) [ 1/20]  lr: 1.0e-05  loss: 7.2500\n\
         mmengine - INFO - Iter(train) [ 2/20]  lr: 1.0e-05  loss: 6.5000\n",
    ),
    (
        "console log",
        "train loss/train/total",
        "[batch=1/9]:\n\t Train time/batch: 0\n\t Train loss/train/total: 7.2500\n\
         [batch=2/9]:\n\t Train time/batch: 1\n\t Train loss/train/total: 6.5000\n",
    ),
    ("console log", "lm loss", "step\u{a0}1 | lm\u{a0}loss:\u{a0}7.25\nstep 2 | lm loss: 6.5\n"),
    (
        "parity golden",
        "loss",
        r#"{"format": 1, "scenario": "s", "arm": "ddp2", "steps": [1, 2], "loss": [7.25, 6.5], "grad_norm": [3.0, 2.0]}"#,
    ),
];
