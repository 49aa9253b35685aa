//! The runs that the judge asks for, and the bounds that it makes of them.

use std::cell::RefCell;

use parity_judge::{
    ArmPlan, BaselineRerun, Criterion, Evidence, Noise, NoiseError, NoiseSource, PairPlan,
    Perturbation, Reference, Replayer, RerunError, Terms, is_near_miss, measure_noise,
};
use parity_schema::arm::Precision::{self, Bf16, Fp32, Fp64};
use parity_schema::gradient_norms::GradientNorms;
use parity_schema::judged::JudgedPair;
use parity_schema::record::{ArmRecord, Probe, Record};
use parity_schema::result::Check;
use parity_spec::{HostTensor, ModelConfig, Table};

use crate::support::{
    LOSSES, Tensors, arm, assert_error, assert_first_finding, assert_passes, record, verdict_of,
};

fn measured(
    baseline: &ArmRecord,
    candidate: &ArmRecord,
    precision: Precision,
    source: NoiseSource,
) -> Result<Noise, NoiseError> {
    let terms = Terms::new(Criterion::Noise);
    let plan = PairPlan::new(ArmPlan::recorded(Fp32), ArmPlan::recorded(precision));
    measure_noise(&Evidence::new(Some(baseline), candidate, &terms), &plan, source)
}

fn judged(baseline: &ArmRecord, candidate: &ArmRecord, noise: &Noise) -> JudgedPair {
    let terms = Terms::new(Criterion::Noise);
    let mut evidence = Evidence::new(Some(baseline), candidate, &terms);
    evidence.noise = Some(noise);
    verdict_of(&evidence)
}

fn among(baseline: &ArmRecord, candidate: &ArmRecord, variant: &Record) -> JudgedPair {
    let noise = measured(baseline, candidate, Fp32, NoiseSource::Variants(&[variant])).unwrap();
    judged(baseline, candidate, &noise)
}

fn shifted(by: f64) -> [f64; 3] {
    LOSSES.map(|loss| loss + by)
}

#[test]
fn the_loss_may_be_eight_times_as_far_off_as_a_variant_is() {
    let against = |gap| among(&arm(&LOSSES), &arm(&shifted(gap)), &record(&shifted(1e-3)));
    assert_passes(&against(7.9e-3), Check::Loss);
    assert_first_finding(&against(8.1e-3), Check::Loss, "rounding explains 8.0e-3");
}

#[test]
fn variants_that_show_no_noise_or_far_too_much_give_no_verdict() {
    let baseline = arm(&LOSSES);
    let none = measured(&baseline, &baseline, Fp32, NoiseSource::Variants(&[&record(&LOSSES)]));
    assert!(matches!(none, Err(NoiseError::NoneSeen { .. })));
    assert_error(&among(&baseline, &baseline, &record(&shifted(0.1))), "any loss would pass");
    let short = measured(&baseline, &baseline, Fp32, NoiseSource::Variants(&[&record(&[5.001])]));
    assert!(short.unwrap_err().to_string().contains("noise run 1 stops at step 1"));
}

#[test]
fn tf32_is_blamed_only_in_an_arm_that_uses_it_and_for_gaps_of_its_size() {
    let tensors = Tensors::new();
    let off_by = |scale: f32, [a, b, c]: [f32; 3]| {
        tensors.arm(&[("a", &[scale, a]), ("b", &[scale, b]), ("c", &[scale, c])])
    };
    let mut variant = off_by(1.0, [1e-7; 3]).measured;
    variant.curve.loss = shifted(1e-6).into();
    let is_blamed = |scale, gaps, dtype: &str| {
        let mut candidate = off_by(scale, gaps);
        candidate.observed.run.get_or_insert_default().dtypes.compute.push(dtype.into());
        let result = among(&off_by(1.0, [0.0; 3]), &candidate, &variant);
        assert_first_finding(&result, Check::Gradients, "at step 1");
        result.findings[0].message.contains("the candidate's matrix products round their inputs")
    };
    assert!(is_blamed(1.0, [5e-4; 3], "tfloat32"));
    assert!(!is_blamed(1.0, [5e-4; 3], "float32"));
    assert!(!is_blamed(1.0, [5e-4, 5e-4, 0.5], "tfloat32"));
    assert!(!is_blamed(1.0, [0.0, 0.0, 5e-3], "tfloat32"));
    assert!(!is_blamed(1.005, [5e-4; 3], "tfloat32"));
}

#[test]
fn noise_that_has_been_stored_gives_the_same_result() {
    let tensors = Tensors::new();
    let mut baseline = tensors.arm(&[("w", &[1.0, 0.0])]);
    baseline.measured.probes.insert(3, tensors.gradients(&[("w", &[1.0, 0.0])]));
    let mut variant = tensors.arm(&[("w", &[1.0, 1e-4])]).measured;
    variant.curve.loss = shifted(1e-5).into();
    // The variant has no step 3, so that step's bound is infinite, which JSON has no number for.
    let noise = measured(&baseline, &baseline, Fp32, NoiseSource::Variants(&[&variant])).unwrap();
    let stored = serde_json::from_str(&serde_json::to_string(&noise).unwrap()).unwrap();
    let result = judged(&baseline, &baseline, &noise);
    assert_eq!(result.gradients[1].bound, f64::INFINITY);
    assert_eq!(judged(&baseline, &baseline, &stored), result);
}

/// The relative error that a step has in this precision, in the stand-ins below.
fn error(precision: Precision) -> f32 {
    match precision {
        Bf16 => 1e-2,
        Precision::Fp16 => 1e-3,
        Fp32 => 1e-6,
        Fp64 => 0.0,
    }
}

fn norm_at_step_2(norm: f64) -> GradientNorms {
    [("w".into(), [(2, norm)].into())].into()
}

/// Stands for a trainer, and notes what is asked of it.
struct StandIn {
    tensors: Tensors,
    table: Table,
    asked: RefCell<Vec<String>>,
    /// By the seed of its perturbation, how many times that size a run's losses move.
    drift: fn(u64) -> f64,
}

impl StandIn {
    fn new() -> Self {
        let table = ModelConfig::preset("llama-tiny").unwrap().table();
        Self { tensors: Tensors::new(), table, asked: RefCell::default(), drift: |_| 1.0 }
    }

    fn step(&self, precision: Precision) -> Probe {
        self.tensors.gradients(&[("w", &[1.0, error(precision)])])
    }

    fn moved_by(&self, moved: Option<Perturbation>) -> f64 {
        moved.map_or(0.0, |moved| moved.relative * (self.drift)(moved.seed))
    }

    fn run(&self, precision: Precision, moved: Option<Perturbation>) -> Record {
        let size = moved.map_or(0.0, |moved| moved.relative);
        self.asked.borrow_mut().push(format!("{precision} moved by {size:.0e}"));
        let mut run = record(&shifted(self.moved_by(moved)));
        run.probes.insert(1, self.step(precision));
        run
    }
}

impl Reference for StandIn {
    fn table(&self) -> &Table {
        &self.table
    }

    fn tokens_per_step(&self) -> usize {
        1
    }

    fn is_baseline(&self, _: Precision) -> bool {
        false
    }

    fn can_replay_baseline(&self) -> bool {
        true
    }

    fn train(
        &self,
        precision: Precision,
        moved: Option<Perturbation>,
        _: &[i64],
    ) -> Result<Record, RerunError> {
        Ok(self.run(precision, moved))
    }

    fn gradient_norms(
        &self,
        _: Precision,
        moved: Option<Perturbation>,
    ) -> Result<GradientNorms, RerunError> {
        Ok(norm_at_step_2(1.0 + 10.0 * self.moved_by(moved)))
    }

    fn replay(&self, replayer: Replayer, step: i64, _: &Probe) -> Result<Probe, RerunError> {
        let (who, precision) = match replayer {
            Replayer::Baseline => ("baseline".into(), Fp64),
            Replayer::Reference(precision) => (precision.to_string(), precision),
        };
        self.asked.borrow_mut().push(format!("{who} at step {step}"));
        Ok(self.step(precision))
    }
}

impl BaselineRerun for StandIn {
    fn can_perturb(&self) -> bool {
        true
    }

    fn train(
        &self,
        precision: Precision,
        moved: Option<Perturbation>,
    ) -> Result<Record, RerunError> {
        Ok(self.run(precision, moved))
    }

    fn train_first_step(&self, precision: Precision) -> Result<Record, RerunError> {
        self.asked.borrow_mut().push(format!("{precision} at step 1"));
        Ok(Record { probes: [(1, self.step(precision))].into(), ..record(&LOSSES[..1]) })
    }
}

#[test]
fn a_gradient_is_bounded_by_its_own_error_in_the_coarser_precision() {
    for (precision, bound, asked) in [
        (Bf16, 5e-2, ["bf16 moved by 2e-3", "bf16 at step 1", "fp32 at step 1"]),
        (Fp32, 4e-5, ["fp32 moved by 1e-7", "fp32 at step 1", "fp64 at step 1"]),
    ] {
        let reference = StandIn::new();
        let baseline = reference.tensors.arm(&[("w", &[1.0, 0.0])]);
        let off_by = |gap: f32| {
            let candidate = reference.tensors.arm(&[("w", &[1.0, gap])]);
            let source = NoiseSource::Reference(&reference);
            judged(
                &baseline,
                &candidate,
                &measured(&baseline, &candidate, precision, source).unwrap(),
            )
        };
        assert_passes(&off_by(0.99 * bound), Check::Gradients);
        assert_eq!(reference.asked.borrow()[2..], asked);
        assert_first_finding(&off_by(1.01 * bound), Check::Gradients, "rounding explains");
    }
}

#[test]
fn a_near_miss_gets_more_runs_and_passes_only_if_one_of_them_drifts_further() {
    const BAND: f64 = 8.0 / 512.0;
    let against = |drift, loss_gap: f64, norm_gap: f64| {
        let reference = StandIn { drift, ..StandIn::new() };
        let mut baseline = arm(&LOSSES);
        baseline.gradient_norms = norm_at_step_2(1.0);
        let mut candidate = arm(&shifted(loss_gap));
        candidate.gradient_norms = norm_at_step_2(1.0 + 10.0 * norm_gap);
        let source = NoiseSource::Reference(&reference);
        let noise = measured(&baseline, &candidate, Bf16, source).unwrap();
        let runs = reference.asked.borrow().len();
        (judged(&baseline, &candidate, &noise).findings.len(), runs)
    };
    let even: fn(u64) -> f64 = |_| 1.0;
    let tailed: fn(u64) -> f64 = |seed| if seed == 5 { 4.0 } else { 1.0 };
    assert_eq!(against(tailed, 0.9 * BAND, 0.9 * BAND), (0, 3));
    assert_eq!(against(tailed, 3.1 * BAND, 0.0), (1, 3));
    assert_eq!(against(tailed, 1.1 * BAND, 0.0).0, 0);
    assert_eq!(against(even, 1.1 * BAND, 0.0).0, 1);
    assert_eq!(against(tailed, 0.0, 1.1 * BAND).0, 0);
    assert_eq!(against(even, 0.0, 1.1 * BAND).0, 1);
    assert_eq!(against(tailed, 0.0, 3.1 * BAND).0, 1);
}

#[test]
fn a_near_miss_with_experts_in_fp32_gets_no_more_runs() {
    let runs = |preset| {
        let table = ModelConfig::preset(preset).unwrap().table();
        let reference = StandIn { table, ..StandIn::new() };
        let source = NoiseSource::Reference(&reference);
        measured(&arm(&LOSSES), &arm(&shifted(1e-5)), Fp32, source).unwrap();
        reference.asked.borrow().iter().filter(|run| *run == "fp32 moved by 1e-7").count()
    };
    assert_eq!(runs("llama-tiny"), 2 + 8);
    assert_eq!(runs("deepseek-tiny"), 2);
}

#[test]
fn a_later_step_is_held_to_the_baselines_replay_from_the_candidates_weights() {
    let reference = StandIn::new();
    let zeros = |param: &parity_spec::Param| {
        let values = vec![0.0; param.elements()];
        (param.name.clone(), HostTensor { shape: param.shape.clone(), values })
    };
    let weights =
        reference.tensors.file(&reference.table.params.iter().map(zeros).collect::<Vec<_>>());
    let at_step_3 = |gradient: &[f32]| {
        let mut arm = arm(&LOSSES);
        let probe = reference.tensors.gradients(&[("w", gradient)]);
        arm.measured.probes.insert(3, Probe { weights: weights.clone(), ..probe });
        arm
    };
    // The baseline's own third step has drifted far away, and must play no part.
    let baseline = at_step_3(&[0.0, 1.0]);
    let against = |candidate: ArmRecord| {
        let noise = measured(&baseline, &candidate, Fp32, NoiseSource::Reference(&reference));
        judged(&baseline, &candidate, &noise.unwrap())
    };
    assert_passes(&against(at_step_3(&[1.0, 0.0])), Check::Gradients);
    assert_first_finding(&against(baseline.clone()), Check::Gradients, "at step 3");
}

#[test]
fn a_baseline_is_run_again_twice_from_moved_weights_and_once_more_finely() {
    let rerun = StandIn::new();
    let baseline = rerun.tensors.arm(&[("w", &[1.0, 0.0])]);
    let noise = measured(&baseline, &baseline, Bf16, NoiseSource::Baseline(&rerun)).unwrap();
    let asked = ["bf16 moved by 0e0", "bf16 moved by 2e-3", "bf16 moved by 2e-3", "fp32 at step 1"];
    assert_eq!(*rerun.asked.borrow(), asked);
    let wrong = rerun.tensors.arm(&[("w", &[1.1, 0.0])]);
    assert_first_finding(&judged(&baseline, &wrong, &noise), Check::Gradients, "explains 5.0e-2");
}

#[test]
fn a_trainers_own_rounding_widens_a_bound_fourfold_at_most() {
    let tensors = Tensors::new();
    let trainer = |error: f32| {
        let mut arm = tensors.arm(&[("w", &[1.0, error])]);
        arm.measured.curve.loss = shifted(error.into()).into();
        arm
    };
    let baseline = trainer(0.0);
    // The variant allows 8e-6 in the loss, and 4e-5 in the gradient.
    let variant = trainer(1e-6).measured;
    let with_own = |candidate: &ArmRecord, fp64: &ArmRecord| {
        let noise =
            measured(&baseline, candidate, Fp32, NoiseSource::Variants(&[&variant])).unwrap();
        let is_near = is_near_miss(&judged(&baseline, candidate, &noise));
        let noise = noise.with_own(&candidate.measured, &fp64.measured).unwrap();
        (is_near, judged(&baseline, candidate, &noise).passed)
    };
    assert_eq!(with_own(&trainer(3e-5), &baseline), (true, true));
    // Its step in fp64 is as far off, so that is no rounding.
    assert_eq!(with_own(&trainer(3e-5), &trainer(3e-5)), (true, false));
    assert_eq!(with_own(&trainer(2e-4), &baseline), (false, false));
}

#[test]
fn a_norm_may_be_off_by_what_its_own_sum_is_and_by_no_more() {
    let tensors = Tensors::new();
    let trainer = |gradient: f32, norm: f64, loss: f64| {
        let values = vec![gradient; 1 << 16];
        let mut arm = tensors.arm(&[("w", &values)]);
        arm.measured.curve.loss = shifted(loss).into();
        arm.measured.curve.grad_norm = vec![Some(256.0 * norm); 3];
        arm
    };
    let baseline = trainer(1.0, 1.0, 0.0);
    let variant = trainer(1.000_002, 1.0, 1e-6).measured;
    assert_passes(&among(&baseline, &trainer(1.0, 1.000_05, 0.0), &variant), Check::GradNorm);
    let scaled = among(&baseline, &trainer(1.000_05, 1.000_05, 0.0), &variant);
    assert_first_finding(&scaled, Check::GradNorm, "the gradient norm is");
}
