//! Which standard a pair is held to.

use parity_judge::{ArmPlan, Code, Criterion, Expect, NoiseAtHand, PairPlan, choose_standard};
use parity_schema::arm::{Precision, Resume, Strategy, Zero};

fn arm(layout: &str) -> ArmPlan {
    ArmPlan::new(Strategy::new(layout.parse().unwrap(), Precision::Fp32), None)
}

fn changed(layout: &str, change: impl Fn(&mut ArmPlan)) -> ArmPlan {
    let mut arm = arm(layout);
    change(&mut arm);
    arm
}

fn resumed(layout: &str, from: &str) -> ArmPlan {
    changed(layout, |arm| arm.resume = Some(Resume { step: 2, layout: from.parse().unwrap() }))
}

fn owes_bits(baseline: ArmPlan, candidate: ArmPlan, code: Code) -> bool {
    let mut plan = PairPlan::new(baseline, candidate);
    plan.code = code;
    plan.noise = NoiseAtHand::Reruns;
    choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion == Criterion::Bitwise
}

fn logs() -> PairPlan {
    PairPlan::new(ArmPlan::recorded(Precision::Fp32), ArmPlan::recorded(Precision::Fp32))
}

#[test]
fn bits_are_owed_where_the_contract_says() {
    let unchanged_numbers = |arm: &mut ArmPlan| {
        arm.strategy.recompute = true;
        arm.strategy.reshard_after_forward = false;
    };
    for (baseline, candidate, on_threads, over_nccl) in [
        (arm("fsdp2+tp2"), arm("ddp2+tp2"), true, true),
        (arm("fsdp4"), arm("ddp4"), true, false),
        (arm("fsdp4"), changed("fsdp4", unchanged_numbers), true, true),
        (arm("tp2"), resumed("tp2", "tp2"), true, true),
        (arm("tp2"), resumed("tp2", "ddp2"), false, false),
        (arm("fsdp4"), arm("ddp2+fsdp2"), false, false),
        (arm("fsdp2"), changed("ddp2", |arm| arm.strategy.microbatches = 2), false, false),
        (
            arm("ddp2"),
            changed("ddp2", |arm| arm.strategy.precision = Precision::Bf16),
            false,
            false,
        ),
    ] {
        for (uses_nccl, is_owed) in [(false, on_threads), (true, over_nccl)] {
            let code = Code::RankOrdered { uses_nccl };
            assert_eq!(owes_bits(baseline, candidate, code), is_owed, "{candidate:?} {code:?}");
        }
    }
}

#[test]
fn the_less_is_known_of_the_code_the_less_is_owed() {
    assert!(owes_bits(arm("single"), arm("tp2"), Code::Exact));
    assert!(owes_bits(arm("ddp2"), arm("ddp2"), Code::Same));
    assert!(!owes_bits(arm("fsdp2"), arm("ddp2"), Code::Same));
    assert!(!owes_bits(arm("ddp2"), arm("ddp2"), Code::Different));
}

#[test]
fn two_logs_are_held_to_their_digits_unless_there_is_noise_to_hold_them_to() {
    let mut plan = logs();
    assert_eq!(choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion, Criterion::Printed);
    assert!(choose_standard(Expect::Noise, Some(&plan)).is_err());
    plan.noise = NoiseAtHand::Variants;
    assert_eq!(choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion, Criterion::Noise);
}

#[test]
fn of_several_stored_pairs_the_strictest_decides_and_the_user_before_any() {
    let loose = Criterion::Tolerance { atol: 1.0, rtol: 0.0 };
    let mut plan = logs();
    plan.stored = vec![loose];
    assert_eq!(choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion, Criterion::Printed);
    plan.stored = vec![Criterion::Noise, Criterion::Bitwise];
    assert_eq!(choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion, Criterion::Bitwise);
    plan.stored = vec![loose, Criterion::Noise];
    let auto = choose_standard(Expect::Auto, Some(&plan)).unwrap();
    assert!(auto.criterion == Criterion::Noise && auto.is_stored);
    let asked = choose_standard(Expect::Bitwise, Some(&plan)).unwrap();
    assert!(asked.criterion == Criterion::Bitwise && !asked.is_stored);
    plan.noise = NoiseAtHand::Variants;
    assert!(!choose_standard(Expect::Noise, Some(&plan)).unwrap().is_stored);
}

#[test]
fn zero_owes_the_bits_of_ddp_unless_nccl_or_another_program_orders_its_sums() {
    let criterion = |layout: &str, zero, code| {
        let plain = arm(layout);
        let mut plan = PairPlan::new(plain, plain);
        plan.candidate.zero = zero;
        plan.code = code;
        plan.noise = NoiseAtHand::Reruns;
        choose_standard(Expect::Auto, Some(&plan)).unwrap().criterion
    };
    let [threads, nccl] = [false, true].map(|uses_nccl| Code::RankOrdered { uses_nccl });
    assert_eq!(criterion("ddp4", Zero::Gradients, threads), Criterion::Bitwise);
    assert_eq!(criterion("ddp4", Zero::Optimizer, nccl), Criterion::Bitwise);
    assert_eq!(criterion("ddp2", Zero::Gradients, nccl), Criterion::Bitwise);
    assert_eq!(criterion("ddp4", Zero::Gradients, nccl), Criterion::Noise);
    assert_eq!(criterion("ddp2", Zero::Optimizer, Code::Same), Criterion::Noise);
}
