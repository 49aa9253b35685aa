//! Where native arithmetic owes equal bits.

use std::sync::atomic::{AtomicBool, Ordering};

use parity_schema::arm::{Precision, Resume};

use crate::case::{Case, bits, record};

#[test]
fn twins_are_equal_to_the_bit_with_clipping_active() {
    for (name, twins) in [
        ("llama", ["ddp2", "fsdp2"]),
        ("llama", ["ddp8", "fsdp8"]),
        ("llama", ["ddp4", "ddp4 zero1"]),
        ("llama", ["ddp4 mb2", "ddp4 mb2 zero2"]),
        ("llama-tied-odd", ["ddp3+cp2+pp2", "ddp3+cp2+pp2 zero2"]),
        ("llama-tied-odd", ["ddp2+fsdp3 zero1", "ddp2+fsdp3 zero2"]),
        ("deepseek", ["ddp2+fsdp2+tp2+ep2", "ddp2+fsdp2+tp2+ep2 zero2"]),
        ("llama", ["ddp4+tp2 mb2", "fsdp4+tp2 mb2"]),
        ("llama-tied-odd", ["ddp3+cp2+pp2", "fsdp3+cp2+pp2"]),
        ("deepseek", ["ddp2+tp4+ep2 sp", "fsdp2+tp4+ep2 sp"]),
        ("deepseek", ["fsdp4+ep2", "fsdp4+ep2 keep recompute"]),
    ] {
        let case = Case::open(name);
        for precision in [Precision::Fp32, Precision::Bf16, Precision::Fp16] {
            let [one, other] = twins.map(|arm| case.run(arm, precision, 4));
            assert!(one.curve.grad_norm[0].unwrap() > case.training.clip_norm);
            assert_eq!(bits(&one), bits(&other), "{twins:?} in {precision}");
        }
    }
}

#[test]
fn a_resume_under_the_same_layout_is_a_straight_run() {
    for (name, text, precision) in [
        ("deepseek-balanced", "fsdp2+tp2+ep2", Precision::Bf16),
        ("llama", "ddp2+tp2 zero2", Precision::Bf16),
        // Its scale moves at every step, and it skips the third.
        ("llama-fp16", "ddp2 zero1", Precision::Fp16),
    ] {
        let case = Case::open(name);
        let mut job = case.arm(text, precision);
        let straight = record(&job);
        job.resume = Some(Resume { step: 3, layout: job.strategy.layout });
        let resumed = record(&job);
        assert_eq!(resumed.measured.lost_in_resume, Some(Vec::new()));
        assert_eq!(bits(&resumed.measured), bits(&straight.measured));
        assert_eq!(resumed.observed.scaled_steps, straight.observed.scaled_steps);
    }
}

#[test]
fn fifty_runs_of_eight_ranks_under_load_neither_hang_nor_differ() {
    let case = Case::open("llama");
    let done = AtomicBool::new(false);
    let runs: Vec<_> = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let runs =
            || (0..50).map(|_| bits(&case.run("ddp2+fsdp2+tp2", Precision::Bf16, 2))).collect();
        let runs = scope.spawn(runs).join();
        done.store(true, Ordering::Relaxed);
        runs.unwrap()
    });
    assert!(runs.iter().all(|run| *run == runs[0]));
}
