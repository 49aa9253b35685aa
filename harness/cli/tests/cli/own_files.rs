//! A trainer is judged on what it wrote in this run, wherever it wrote it.

use parity_spec::{HostTensor, write_tensors};

use crate::support::{Sandbox, assert_first_finding, assert_has, pair, steps_seen};

/// The candidate's losses are 6 higher.
const DIFFERING: &str = "[ $layout = ddp2 ] && BASE=9\n";

fn with_gradients(script: &str, keys: &str) -> Sandbox {
    let script = format!("lines 1 $steps\n{script}");
    let sandbox = Sandbox::with_script(&script, keys, "require = ['gradients']");
    for (layout, value) in [("fsdp2", 1.0), ("ddp2", 2.0)] {
        let tensor = ("w".to_owned(), HostTensor { shape: vec![2], values: vec![value; 2] });
        write_tensors(&sandbox.path(&format!("{layout}.safetensors")), &[tensor]).unwrap();
    }
    sandbox
}

#[test]
fn arms_that_share_a_file_of_gradients_are_each_judged_on_their_own() {
    let shared = "cp $layout.safetensors g.safetensors";
    for (script, path) in [
        (shared.to_owned(), "g.safetensors"),
        (format!("{shared}; ln -s $PWD/g.safetensors $out/g"), "{out}/g"),
        (format!("{shared}; ln g.safetensors $out/g"), "{out}/g"),
        (format!("{shared}; ln -s $PWD $out/here"), "{out}/here/g.safetensors"),
    ] {
        let sandbox = with_gradients(&script, &format!("gradients = '{path}'"));
        assert_first_finding(&sandbox.first_pair("run", 1), "gradients", "2 times too large");
    }
}

#[test]
fn a_link_to_an_old_file_is_not_this_runs() {
    with_gradients("ln -s $PWD/fsdp2.safetensors $out/g", "gradients = '{out}/g'")
        .cannot_judge("as it was");
}

#[test]
fn a_candidate_that_adds_no_loss_to_a_shared_log_is_an_error() {
    let script = "if [ $layout = fsdp2 ]; then lines 1 $steps; else echo out of memory; fi >> log";
    Sandbox::with_script(script, "log = 'log'", "")
        .cannot_judge("took only what the command added");
}

#[test]
fn arms_that_append_to_one_log_are_each_judged_on_their_own_lines() {
    let rows = "[ -e log.csv ] || echo step,loss > log.csv\n\
                for s in $(seq $steps); do echo $s,${BASE:-3}.$((1000 - s)); done >> log.csv";
    for (script, log) in [("lines 1 $steps >> log", "log = 'log'"), (rows, "log = 'log.csv'")] {
        let pair = Sandbox::with_script(script, log, "").first_pair("run", 0);
        assert_eq!(steps_seen(&pair, "loss"), [20, 20]);
        Sandbox::with_script(&[DIFFERING, script].concat(), log, "").parity("run", 1);
    }
}

#[test]
fn an_earlier_runs_log_is_never_read_even_if_it_is_touched() {
    for script in ["true", "touch runs/$layout/*", "chmod 600 runs/$layout/*"] {
        for keys in ["log = 'runs/{layout}'", "record = 'runs/{layout}'"] {
            let sandbox = Sandbox::with_script(script, keys, "");
            let old = "mkdir -p runs/$l; (. ./t.sh; lines 1 20) > runs/$l/metrics.jsonl";
            sandbox.shell(&format!("set +e; for l in fsdp2 ddp2; do {old}; done"));
            sandbox.cannot_judge("metrics.jsonl as it was");
        }
    }
}

#[test]
fn a_log_that_is_written_anew_with_the_same_bytes_is_this_runs() {
    for script in ["lines 1 $steps > log", "rm -f log; lines 1 $steps > log"] {
        let sandbox = Sandbox::with_script(script, "log = 'log'", "");
        for _ in 0..2 {
            assert_eq!(steps_seen(&sandbox.first_pair("run", 0), "loss"), [20, 20]);
        }
    }
}

#[test]
fn the_other_arms_tensors_in_a_shared_record_folder_are_left_out() {
    let script = "mkdir -p r/grads; lines 1 $steps > r/metrics.jsonl
        [ $layout = ddp2 ] ||
            for s in 1 20; do cp fsdp2.safetensors r/grads/step-$s.safetensors; done";
    with_gradients(script, "record = 'r'").cannot_judge("lacks the candidate's gradients");
}

#[test]
fn a_recorded_arm_that_a_trainer_writes_over_is_an_error() {
    let sandbox = Sandbox::with_script("lines 1 20 > log", "log = 'log'", "");
    sandbox.shell("echo '{\"step\": 1, \"loss\": 9.5}' > log");
    let trainer = "[trainer.t]\ncommand = ['sh', 't.sh']\nlog = 'log'\n";
    let pairs = pair("{ trainer = 't' }", "{ log = 'log' }", "expect = 'bitwise'");
    sandbox.write("parity.toml", [trainer, &pairs].concat());
    sandbox.cannot_judge("has changed since the run began");
}

#[test]
fn recorded_arms_that_name_one_file_of_gradients_have_none_compared() {
    let sandbox = with_gradients("", "");
    sandbox.write("log", "step 1 loss 2.5000\nstep 2 loss 2.2500\n");
    let arm = "{ log = 'log', gradients = 'ddp2.safetensors' }";
    sandbox.write("parity.toml", pair(arm, arm, ""));
    assert_has(&sandbox.first_pair("run", 0)["coverage"].to_string(), "name the same file");
}

#[test]
fn a_pipe_in_a_record_is_refused_and_never_waited_for() {
    for name in ["metrics.jsonl", "digests.json", "grads/step-1.safetensors", "trace/rank-0.json"] {
        let script = format!("mkdir $out/grads $out/trace; lines 1 20; mkfifo $out/{name}");
        Sandbox::with_script(&script, "", "").cannot_judge("not a regular file");

        let sandbox = Sandbox::new();
        sandbox.shell("mkdir -p r/grads r/trace; sh metrics.sh r 2.5 2.25");
        sandbox.shell(&format!("rm -f r/{name}; mkfifo r/{name}"));
        sandbox.refuses("diff r r", &["not a regular file"]);
    }
    for key in ["log", "trace"] {
        let keys = format!("{key} = '{{out}}/pipe'");
        Sandbox::with_script("lines 1 20; mkfifo $out/pipe", &keys, "")
            .cannot_judge("regular file");
    }
    let sandbox = Sandbox::with(&pair("{ log = 'pipe' }", "{ log = 'pipe' }", ""));
    sandbox.shell("mkfifo pipe");
    sandbox.refuses("run", &["not a regular file"]);
}

#[test]
fn a_log_that_is_written_anew_after_a_shorter_run_is_read_whole() {
    let sandbox = Sandbox::with_script(
        "(sleep 0.3; lines 1 $steps) > $layout.log",
        "log = '{layout}.log'",
        "",
    );
    sandbox.parity("run --steps 10", 0);
    assert_eq!(steps_seen(&sandbox.first_pair("run", 0), "loss"), [20, 20]);
}

#[test]
fn lines_that_only_carry_an_earlier_runs_log_on_are_an_error() {
    let script = "[ -e $layout.log ] && first=11; lines ${first:-1} $steps >> $layout.log";
    let sandbox = Sandbox::with_script(script, "log = '{layout}.log'", "");
    sandbox.parity("run --steps 10", 0);
    sandbox.cannot_judge("its first steps may be an earlier run's");
}

#[test]
fn the_other_arms_log_is_not_this_runs_once_it_is_copied_in() {
    let script = "[ $layout = ddp2 ] || { sleep 0.1; lines 1 $steps > log; sleep 0.1; }
        cp -p log $out/metrics.jsonl";
    Sandbox::with_script(script, "", "").cannot_judge("written by an earlier command of this run");
}
