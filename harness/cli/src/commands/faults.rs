//! `parity faults`: the catalogue, and its replay beside the checks that others use.

use parity_engine::Fault::{self, *};
use parity_schema::result::{PairResult, Verdict};
use serde_json::json;

use crate::args::RunArgs;
use crate::console;
use crate::exit::{Exit, Result};
use crate::run::{self, Suite};
use crate::scenario::Scenario;

pub(super) fn list(as_json: bool) -> Result<()> {
    let rows = Fault::ALL
        .iter()
        .map(|fault| vec![fault.name().into(), fault.summary().into(), fault.needs()]);
    if as_json {
        let rows: Vec<_> =
            rows.map(|row| json!({"name": row[0], "summary": row[1], "needs": row[2]})).collect();
        return console::print(&format!("{:#}\n", json!(rows)));
    }
    let heading = ["fault", "what goes wrong", "needs"].map(String::from).to_vec();
    console::print(&console::table(&[heading].into_iter().chain(rows).collect::<Vec<_>>()))
}

/// A preset, and the smallest arm of it that hosts the fault.
fn host(fault: Fault) -> (&'static str, &'static str) {
    let (llama, tied, deepseek) = ("llama-tiny", "llama-tiny-tied", "deepseek-tiny");
    match fault {
        OwnInit | OneUlpGradient => (llama, "layout = 'single'"),
        UncastCollective | UnwaitedCollective | GradScale | SkipGradSync | MeanOfMeans => {
            (llama, "layout = 'ddp2'")
        }
        NoBackwardGather | ReadBeforeWait | LocalClipNorm | NoWeightDecay | StaleGather => {
            (llama, "layout = 'fsdp2'")
        }
        ReplicatedNormTwice | PartialInputGrad | FusedSplit => (llama, "layout = 'tp2'"),
        TiedGradTwice => (tied, "layout = 'single'"),
        ClearedAccumulation | Bf16Accumulation => (llama, "layout = 'single', microbatches = 4"),
        LastMicrobatchUnsynced => (llama, "layout = 'ddp2', microbatches = 2"),
        UnorderedSum => (llama, "layout = 'ddp4'"),
        ExtraAllToAll | MissingAllToAll | ExpertGradScale | ExpertsLeftOutOfNorm => {
            (deepseek, "layout = 'fsdp2+ep2'")
        }
        ExpertGradUnscattered | ExpertScatterFirst => (deepseek, "layout = 'fsdp4+ep2'"),
        WrongRouting => (deepseek, "layout = 'single'"),
        RouterGradUnsummed => (deepseek, "layout = 'tp2+ep2'"),
        RopeKeyUnsummed => (deepseek, "layout = 'tp2'"),
        SpNormUnsummed => (llama, "layout = 'tp2', sequence_parallel = true"),
        CpNoGradSync | CpLossScale => (llama, "layout = 'cp2'"),
        PpRescale => (llama, "layout = 'pp2'"),
        PpTiedUnsynced => (tied, "layout = 'pp2'"),
        ResumeDropsState => (llama, "layout = 'fsdp2', resume = { step = 2, layout = 'fsdp2' }"),
    }
}

fn scenario(fault: Fault, is_exact: bool) -> Result<Scenario> {
    let (preset, arm) = host(fault);
    // Id 0 is the stream's commonest, so ranks count different numbers of targets.
    let ignored = if fault == MeanOfMeans { ", ignore_id = 0" } else { "" };
    let arithmetic = if is_exact || fault == OneUlpGradient { "exact" } else { "native" };
    let precisions = if fault == UncastCollective { "'bf16'" } else { "['fp32', 'bf16']" };
    let text = format!(
        "model.preset = '{preset}'\n\
         data = {{ seq_len = 32, global_batch = 8{ignored} }}\n\
         train = {{ steps = 10, lr = 3e-3, arithmetic = '{arithmetic}' }}\n\
         [[pair]]\nbaseline = 'single'\ncandidate = {{ {arm}, fault = '{fault}' }}\n\
         precision = {precisions}\nexpect = 'diverge'"
    );
    Scenario::parse(&text, fault.name().as_ref())
}

pub(super) fn replay(is_exact: bool, args: &RunArgs) -> Result<Exit> {
    let faults = Fault::ALL.iter().filter(|&&fault| !is_exact || fault != UnorderedSum);
    let scenarios = faults.map(|&fault| scenario(fault, is_exact)).collect::<Result<_>>()?;
    let generated_by = ["faults", "--run"]
        .into_iter()
        .chain(is_exact.then_some("--exact"))
        .map(String::from)
        .collect();
    let suite = Suite { scenarios, left_out: Vec::new(), generated_by: Some(generated_by) };
    let Some(finished) = run::run(suite, args)? else { return Ok(Exit::Passed) };
    if args.json {
        console::print_result(&finished.result, true)?;
        return Ok(finished.exit);
    }
    let (pairs, word) =
        (&finished.result.pairs, |caught| if caught { "caught" } else { "missed" }.to_owned());
    let heading = [
        "fault",
        "precision",
        "loss within 5%",
        "loss within 1e-3",
        "gradients within 8.3%",
        "caught by",
    ];
    let mut rows = vec![heading.map(String::from).to_vec()];
    for pair in pairs {
        let mut checks: Vec<&str> = Vec::new();
        for name in pair.findings.iter().map(|finding| finding.check.name()) {
            checks.extend((!checks.contains(&name)).then_some(name));
        }
        let ours = match (pair.verdict, &pair.reason) {
            (Verdict::Error, Some(reason)) => format!("could not run: {reason}"),
            _ if checks.is_empty() => "MISSED".into(),
            _ => checks.join(", "),
        };
        let precision = pair.candidate.precision.map_or("", |precision| precision.name());
        rows.push(
            [pair.scenario.clone(), precision.into()]
                .into_iter()
                .chain(others(pair).map(word))
                .chain([ours])
                .collect(),
        );
    }
    let theirs = (0..3).map(|rule| pairs.iter().filter(|pair| others(pair)[rule]).count());
    let totals = theirs
        .chain([pairs.iter().filter(|pair| pair.passed).count()])
        .map(|it| format!("{it} of {}", pairs.len()));
    rows.push(["all".into(), String::new()].into_iter().chain(totals).collect());
    console::print(&console::table(&rows))?;
    Ok(finished.exit)
}

/// Whether each of three fixed tolerances would have failed the pair.
fn others(pair: &PairResult) -> [bool; 3] {
    let exceeds = |gap: f64, limit: f64| gap.is_nan() || gap > limit;
    let losses = || pair.baseline.curve.loss.iter().zip(&pair.candidate.curve.loss);
    [
        losses().any(|(due, seen)| exceeds((due - seen).abs(), 0.05 * due.abs())),
        losses().any(|(due, seen)| exceeds((due - seen).abs(), 1e-3)),
        pair.gradients.iter().any(|tensor| tensor.step == 1 && exceeds(tensor.gap, 0.083)),
    ]
}
