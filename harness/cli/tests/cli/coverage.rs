//! Every pass says what it saw, and a check that saw nothing has not run.

use parity_spec::{TensorSet, write_tensors};

use crate::support::{
    MICRO, Sandbox, assert_first_finding, assert_has, console_log, falling, pair, steps_seen, text,
};

/// A trainer that hands in the engine's record of `ddp2`, after running `edit` in `{out}`.
fn copied(edit: &str, pair_keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("made.toml", [MICRO, &pair("single", "ddp2", "")].concat());
    sandbox.parity("run made.toml --records --out made", 0);
    sandbox.write("t.sh", format!("cp -R made/records/made/ddp2.fp32/. $1; cd $1; {edit}"));
    let trainer = "[trainer.t]\ncommand = ['sh', 't.sh', '{out}']\n";
    let pairs = pair("single", "{ trainer = 't', layout = 'ddp2' }", pair_keys);
    sandbox.write("parity.toml", [MICRO, trainer, &pairs].concat());
    sandbox
}

#[test]
fn every_check_has_its_steps_and_either_a_sensitivity_or_a_reason() {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "ddp2+tp2", "")].concat());
    let table = sandbox.parity("run", 0).stdout;
    let pair = &sandbox.json("parity-out/result.json")["pairs"][0];
    for (check, status) in pair["checks"].as_object().unwrap() {
        let coverage = &pair["coverage"][check];
        let [steps, of] = steps_seen(pair, check);
        if status == "passed" {
            assert!(steps == of && steps > 0, "{check}: {coverage}");
            assert!(coverage["sensitivity"].as_f64().unwrap() < 1e-2, "{check}: {coverage}");
        } else {
            assert!(steps == 0 && coverage["why"].is_string(), "{check}: {coverage}");
        }
    }
    let widest =
        pair["gradients"].as_array().unwrap().iter().map(|it| it["bound"].as_f64().unwrap());
    assert_eq!(pair["coverage"]["gradients"]["sensitivity"], widest.fold(0.0, f64::max));
    assert_eq!(pair["candidate"]["observed"]["ranks"], 4);
    for page in
        [table, sandbox.read("parity-out/summary.md"), sandbox.read("parity-out/report.html")]
    {
        assert_has(&page, "inputs 3/3 exactly");
        assert_has(&page, "gradients 3/3 to ");
    }
    assert_has(&sandbox.parity("report parity-out --out again", 0).stdout, "gradients 3/3 to ");
}

#[test]
fn a_missing_probe_is_reported_and_fails_require() {
    let require = "require = ['gradients']";
    assert_eq!(steps_seen(&copied("", require).first_pair("run", 0), "gradients"), [3, 3]);
    let lacks = "lacks the candidate's gradients at step 3";
    for edit in ["rm grads/step-3*", "rm grads/step-3* parity-record.json"] {
        copied(edit, require).cannot_judge(lacks);
        assert_has(&copied(edit, "").parity("run", 0).stdout, lacks);
    }
}

#[test]
fn a_tensor_that_both_arms_lack_at_one_step_fails_require() {
    let sandbox = copied("", "");
    sandbox.shell("cp -R made/records/made/ddp2.fp32 a; rm a/parity-record.json");
    sandbox.shell("sed -i 's/,.grad_norm.*/}/' a/metrics.jsonl");
    let file = sandbox.path("a/grads/step-3.safetensors");
    let set = TensorSet::open(std::slice::from_ref(&file)).unwrap();
    let kept = set.names().skip(1).map(|name| (name.to_owned(), set.read(name).unwrap()));
    write_tensors(&file, &kept.collect::<Vec<_>>()).unwrap();
    sandbox.shell("cp -R a b");
    let records = pair("{ record = 'a' }", "{ record = 'b' }", "require = ['gradients']");
    sandbox.write("parity.toml", records);
    sandbox.cannot_judge("lacks the gradients of lm_head.weight at step 3");
}

#[test]
fn update_does_not_pass_with_no_weights_seen() {
    let require = "require = ['update']";
    copied("", require).parity("run", 0);
    copied("rm -r weights parity-record.json", require).cannot_judge("no weights after an update");
    copied("rm -r weights", require).cannot_judge("lacks the tensors that were audited at step 2");
}

#[test]
fn the_baselines_repeat_does_not_pass_for_the_candidate() {
    let pair = copied("rm -r repeat", "").first_pair("run", 0);
    assert_eq!(pair["checks"]["repeat"], "not run");
}

#[test]
fn a_run_on_one_rank_that_declares_more_fails() {
    let script = |ranks: &str| {
        format!("lines 1 $steps > $out/metrics.jsonl; echo [] > $out/replicas.json\n{ranks}")
    };
    let stating =
        |ranks: u32| script(&format!("echo '{{\"ranks\": {ranks}}}' > $out/observed.json"));
    let pair = Sandbox::with_script(&stating(1), "", "").first_pair("run", 1);
    assert_first_finding(&pair, "collectives", "declares ddp2, which has 2 ranks, and 1 took part");
    assert_eq!(pair["checks"]["replicas"], "not run");

    let pair = Sandbox::with_script(&stating(2), "", "").first_pair("run", 0);
    assert_eq!(pair["checks"]["replicas"], "passed");

    let pair = Sandbox::with_script(&script(""), "", "").first_pair("run", 0);
    assert_eq!(pair["checks"]["replicas"], "not run");
    assert_has(&pair["notes"].to_string(), "does not say how many ranks took part");
}

#[test]
fn torchruns_ranks_count_for_a_record_that_does_not_state_its_own() {
    let script = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=3 sleep 2; lines 1 $steps";
    let pair = Sandbox::with_script(script, "", "").first_pair("run", 1);
    assert_first_finding(&pair, "collectives", "and 3 took part");
}

#[test]
fn an_arm_that_states_no_layout_may_have_any_number_of_ranks() {
    let script = "lines 1 $steps > $out/metrics.jsonl; echo '{\"ranks\": 8}' > $out/observed.json";
    let sandbox = Sandbox::with_script(script, "", "");
    sandbox.replace("parity.toml", "'fsdp2'", "{}");
    sandbox.replace("parity.toml", "'ddp2'", "{}");
    assert_eq!(sandbox.first_pair("run", 0)["candidate"]["observed"]["ranks"], 8);
}

#[test]
fn logs_that_print_four_digits_are_never_called_bitwise() {
    let sandbox = Sandbox::with_script("lines 1 $steps", "", "");
    sandbox.write("a.log", console_log(1..=20, falling));
    for line in ["run", "diff a.log a.log --out parity-out"] {
        let output = sandbox.parity(line, 0);
        assert_has(&output.stdout, "equal as printed");
        let pages =
            ["summary.md", "report.html"].map(|it| sandbox.read(&format!("parity-out/{it}")));
        for page in [output.stdout, output.stderr].iter().chain(&pages) {
            assert!(!page.contains("bitwise"), "{page}");
        }
    }
}

#[test]
fn a_tolerance_finer_than_the_logs_says_that_it_was_widened() {
    let sandbox = Sandbox::empty();
    sandbox.write("a.log", console_log(1..=20, falling));
    let notes =
        |atol| sandbox.first_pair(&format!("diff a.log a.log --atol {atol}"), 0)["notes"].clone();
    assert_has(text(&notes("1e-9")[0]), "the tolerance was widened to 5.0e-5");
    assert!(notes("1e-3")[0].is_null());
    sandbox.refuses("diff a.log a.log --atol 100", &["any loss would pass"]);
}

#[test]
fn norms_that_are_not_finite_fail_under_a_tolerance_unless_a_scaler_recovers() {
    let sandbox = Sandbox::empty();
    let write = |name: &str, steps: std::ops::RangeInclusive<i64>, odd: &str| {
        let line = |step| {
            let norm = if steps.contains(&step) { odd } else { "1.0000" };
            format!("step {step} loss {:.4} grad_norm {norm}\n", falling(step))
        };
        sandbox.write(name, (1..=20).map(line).collect::<String>());
    };
    write("a.log", 0..=0, "");
    for (steps, odd, code) in
        [(1..=20, "nan", 1), (7..=7, "nan", 1), (15..=20, "inf", 1), (7..=7, "inf", 0)]
    {
        write("b.log", steps, odd);
        let pair = sandbox.first_pair("diff a.log b.log --atol 1e-3", code);
        assert_eq!(pair["checks"]["grad_norm"], if code == 0 { "not run" } else { "failed" });
    }
    write("b.log", 1..=20, "nan");
    assert_first_finding(&sandbox.first_pair("diff b.log b.log", 1), "grad_norm", "20 of its 20");
}
