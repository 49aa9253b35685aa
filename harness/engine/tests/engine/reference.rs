//! Every layout against what transformers and PyTorch compute.

use parity_engine::{Job, check_fit};
use parity_schema::arm::{Precision, Schedule, Strategy};
use parity_schema::layout::Layout;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::case::{Case, strategy};

fn assert_all_match(name: &str, precision: Precision, arms: &[&str]) {
    let case = Case::open(name);
    arms.iter().for_each(|arm| case.assert_matches(&case.job(strategy(arm, precision))));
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
fn both_models_match_under_every_axis_and_pair_of_axes() {
    for (name, mixed) in [("llama", "fsdp2+tp2+cp2+pp2"), ("deepseek", "fsdp2+tp2+cp2+pp2+ep2")] {
        let case = Case::open(name);
        case.assert_matches(&case.job(strategy(mixed, Precision::Fp32)));
        for axes in (1..64u32).filter(|axes| axes.count_ones() <= 2) {
            let layout =
                Layout::from_degrees(std::array::from_fn(|axis| 1 + (axes >> axis & 1) as usize));
            let strategy = Strategy::new(layout, Precision::Fp32);
            let fits =
                check_fit(&case.checkpoint.config.table(), &case.training, &strategy).is_ok();
            if fits && layout.to_string().parse() == Ok(layout) {
                case.assert_matches(&case.job(strategy));
            }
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

#[test]
fn random_layouts_and_options_match() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for name in ["llama", "deepseek", "llama-tied-odd", "deepseek-yarn", "deepseek-balanced"] {
        let case = Case::open(name);
        for _ in 0..12 {
            let job = case.job(draw_strategy(&case, Precision::Fp32, &mut random));
            case.assert_matches(&Job { steps: 1..=3, ..job });
        }
    }
}
