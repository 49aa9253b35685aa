//! Every layout against what transformers and PyTorch compute.

use parity_engine::{ArmJob, check_fit};
use parity_schema::arm::{Precision, Schedule, Strategy, Zero};
use parity_schema::layout::Layout;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::case::{Case, case_names, cut, record};

fn assert_all_match(name: &str, precision: Precision, arms: &[&str]) {
    let case = Case::open(name);
    arms.iter().for_each(|arm| case.assert_matches(&case.arm(arm, precision)));
}

const LLAMA_LAYOUTS: [&str; 9] =
    ["single", "ddp2", "fsdp2", "fsdp8", "tp2", "tp4", "ddp2+tp2", "fsdp2+tp2", "ddp2+fsdp2"];

#[test]
fn llama_matches_in_fp32() {
    assert_all_match("llama", Precision::Fp32, &LLAMA_LAYOUTS);
    assert_all_match("llama", Precision::Fp64, &["single"]);
}

#[test]
fn llama_matches_in_bf16() {
    assert_all_match("llama", Precision::Bf16, &LLAMA_LAYOUTS);
}

#[test]
fn deepseek_matches_in_fp32() {
    let layouts =
        ["single", "ddp2", "fsdp2", "tp2", "fsdp2+ep2", "fsdp4+ep2", "fsdp8+ep8", "fsdp2+tp2+ep4"];
    assert_all_match("deepseek", Precision::Fp32, &layouts);
}

#[test]
fn every_fixture_matches_under_every_axis_and_pair_of_axes() {
    for name in case_names() {
        let case = Case::open(&name);
        case.assert_matches(&case.arm("single", Precision::Fp32));
        for axes in (1..64u32).filter(|axes| axes.count_ones() <= 2) {
            let layout =
                Layout::from_degrees(std::array::from_fn(|axis| 1 + (axes >> axis & 1) as usize));
            let strategy = Strategy::new(layout, Precision::Fp32);
            let fits =
                check_fit(&case.checkpoint.config.table(), &case.training, &strategy).is_ok();
            if fits && layout.to_string().parse() == Ok(layout) {
                case.assert_matches(&cut(case.job(strategy), 2));
            }
        }
    }
}

#[test]
fn all_the_axes_together_match() {
    for name in ["llama", "qwen3-packed"] {
        assert_all_match(name, Precision::Fp32, &["fsdp2+tp2+cp2+pp2", "ddp2+tp2+cp2+pp2 zero2"]);
    }
    for name in ["deepseek", "qwen3-moe-aux"] {
        assert_all_match(name, Precision::Fp32, &["fsdp2+tp2+cp2+pp2+ep2"]);
    }
}

#[test]
fn fp16_skips_the_steps_that_pytorchs_scaler_does() {
    let case = Case::open("llama-fp16");
    let skipped: Vec<i64> = serde_json::from_value(case.facts["skipped_steps"].clone()).unwrap();
    let scales: Vec<f64> = serde_json::from_value(case.facts["loss_scales"].clone()).unwrap();
    for text in ["single", "fsdp2", "tp2 sp lp", "cp2+pp2", "ddp2 mb2 zero2", "ddp3 zero1"] {
        let arm = record(&case.arm(text, Precision::Fp16));
        let steps = &arm.observed.scaled_steps;
        assert_eq!(Vec::from_iter(steps.values().map(|it| it.scale)), scales, "{text}");
        assert!(steps.values().all(|it| it.updated_ranks.is_empty()));
        for row in case.expected() {
            let step = row[0] as i64;
            let (loss, norm) = arm.measured.curve.at(step).unwrap();
            assert!((loss - row[1]).abs() < 2e-3, "{text}, step {step}: {loss}");
            assert_eq!(arm.overflowed_at(step), skipped.contains(&step), "{text}, step {step}");
            assert_eq!(norm.unwrap().is_infinite(), skipped.contains(&step));
        }
    }
}

#[test]
fn odd_shapes_schedules_and_ignored_targets_match() {
    let odd = ["single", "fsdp3", "tp3", "ddp2+tp3 sp lp", "fsdp6 mb2", "ddp3+pp2", "fsdp2+cp3"];
    assert_all_match("llama-tied-odd", Precision::Fp32, &odd);
    assert_all_match("llama-rope3", Precision::Fp32, &["single", "fsdp3+tp2"]);
    let yarn = ["single", "tp3", "fsdp3+ep3", "fsdp2+tp3+ep6 sp", "fsdp6+ep2 recompute"];
    assert_all_match("deepseek-yarn", Precision::Fp32, &yarn);
    let balanced = ["single", "tp2", "ddp2+tp2+ep2", "fsdp2+cp2+pp2 recompute"];
    assert_all_match("deepseek-balanced", Precision::Fp32, &balanced);
}

/// A valid strategy of at most 12 ranks, with every option drawn.
pub(crate) fn draw_strategy(
    case: &Case,
    precision: Precision,
    random: &mut ChaCha8Rng,
) -> Strategy {
    loop {
        let mut degree = || *[1, 1, 1, 2, 2, 3, 4].choose(random).unwrap();
        let layout = Layout::from_degrees(std::array::from_fn(|_| degree()));
        let strategy = Strategy {
            microbatches: degree(),
            reshard_after_forward: random.random(),
            sequence_parallel: random.random(),
            loss_parallel: random.random(),
            recompute: random.random(),
            schedule: *Schedule::ALL.choose(random).unwrap(),
            ..Strategy::new(layout, precision)
        };
        let fits = check_fit(&case.checkpoint.config.table(), &case.training, &strategy).is_ok();
        if fits && layout.ranks() <= 12 && layout.to_string().parse() == Ok(layout) {
            return strategy;
        }
    }
}

/// With a stage of ZeRO drawn too, where there are ddp ranks.
pub(crate) fn draw_job(case: &Case, strategy: Strategy, random: &mut ChaCha8Rng) -> ArmJob {
    let mut job = cut(case.job(strategy), 3);
    if strategy.layout.ddp > 1 {
        job.zero = Zero::try_from(random.random_range(0..=2)).unwrap();
    }
    job
}

#[test]
fn random_layouts_and_options_match() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for name in case_names() {
        let case = Case::open(&name);
        for _ in 0..12 {
            let strategy = draw_strategy(&case, Precision::Fp32, &mut random);
            case.assert_matches(&draw_job(&case, strategy, &mut random));
        }
    }
}
