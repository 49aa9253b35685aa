//! `--resume` keeps a pair only if all that made it is unchanged, and drops none that was judged.

use crate::support::{
    MICRO, Running, Sandbox, assert_has, column, faulty, pair, text, trainer_pair,
};

/// A trainer's pair, and then one that interrupts the first run. `lib.sh` decides the losses.
fn stopping(trainer_keys: &str) -> Sandbox {
    let sandbox = Sandbox::with_script(". ./lib.sh; lines 1 $steps", trainer_keys, "");
    sandbox.write("lib.sh", "[ $layout = ddp2 ] && BASE=$WRONG\n");
    let stop = "[ -e stopped ] || { touch stopped; kill -INT $PPID; sleep 900; }\n\
                seq 20 | sed 's/.*/step & loss 2.5000/'";
    sandbox.write("stop.sh", stop);
    let stopper = trainer_pair("stop", "command = ['sh', 'stop.sh']");
    sandbox.write("parity.toml", sandbox.read("parity.toml") + &stopper);
    sandbox
}

fn stopped(trainer_keys: &str) -> Sandbox {
    let sandbox = stopping(trainer_keys);
    sandbox.parity("run --jobs 1", 130);
    sandbox
}

#[test]
fn a_trainers_pair_is_kept_while_nothing_has_changed() {
    assert_has(&stopped("").parity("run --resume", 0).stderr, "(kept)");
}

#[test]
fn a_script_that_the_trainer_reads_has_changed() {
    let sandbox = stopped("");
    sandbox.replace("lib.sh", "$WRONG", "999999");
    sandbox.parity("run --resume", 1);
}

#[test]
fn a_variable_has_changed() {
    Running::start(stopped("").command("run --resume").env("WRONG", "9")).exits(1);
}

#[test]
fn a_file_elsewhere_that_the_trainer_names_has_changed() {
    let elsewhere = Sandbox::empty();
    elsewhere.write("base", "3");
    let sandbox = stopping(&format!("env = {{ FILE = '{}' }}", elsewhere.path("base").display()));
    sandbox.replace("lib.sh", "$WRONG", "$(cat $FILE)");
    sandbox.parity("run --jobs 1", 130);
    elsewhere.write("base", "9");
    sandbox.parity("run --resume", 1);
}

#[test]
fn the_rate_has_changed() {
    let sandbox = stopping("");
    sandbox.replace("lib.sh", "BASE=$WRONG", "grep -q 0.004 $PARITY_SETTINGS && BASE=9");
    sandbox.parity("run --jobs 1", 130);
    sandbox.replace("parity.toml", "3e-3", "4e-3");
    sandbox.parity("run --resume", 1);
}

#[test]
fn the_branch_that_rev_names_has_moved() {
    let sandbox = stopping("cwd = '{src}'");
    sandbox.replace("parity.toml", "'ddp2'", "{ layout = 'ddp2', rev = 'feature' }");
    let git = "git -c user.name=Tester -c user.email=tester@example.com";
    sandbox.shell(&format!(
        "git init -q; git add t.sh lib.sh; {git} commit -qm honest; git branch feature
         git checkout -q -b bug; echo BASE=9 > lib.sh; {git} commit -qam bug; git checkout -q -"
    ));
    sandbox.parity("run --jobs 1", 130);
    sandbox.shell("git branch -f feature bug");
    sandbox.parity("run --resume", 1);
}

fn with_a_failure() -> Sandbox {
    let candidates = format!("['ddp2', {}, 'tp2']", faulty("ddp2", "grad-scale"));
    Sandbox::with(&[MICRO, &pair("single", &candidates, "")].concat())
}

#[test]
fn a_filter_takes_no_judged_pair_out_of_a_resumed_run() {
    for first in ["run --fail-fast", "run"] {
        let sandbox = with_a_failure();
        sandbox.parity(first, 1);
        let result = sandbox.result("run --resume -k tp2", 1);
        assert_eq!(column(&result["pairs"], "verdict"), ["close", "diverged", "close"]);
    }
}

#[test]
fn a_scenario_that_is_no_longer_named_keeps_its_failures_and_not_its_passes() {
    let sandbox = with_a_failure();
    sandbox.write("other.toml", [MICRO, &pair("fsdp2", "ddp2", "")].concat());
    sandbox.parity("run parity.toml other.toml --fail-fast", 1);
    let result = sandbox.result("run other.toml --resume", 1);
    assert_eq!(column(&result["pairs"], "verdict"), ["bitwise", "skipped", "diverged"]);
    assert_has(text(&result["pairs"][1]["reason"]), "it passed in the run that was resumed");
}

#[test]
fn a_pair_that_was_not_stored_is_run_again_for_records() {
    let sandbox = with_a_failure();
    sandbox.parity("run --fail-fast", 1);
    sandbox.parity("run --resume --records", 1);
    sandbox.parity("judge parity-out", 1);
}

#[test]
fn a_file_that_a_script_names_in_another_folder_or_a_build_has_changed() {
    let elsewhere = Sandbox::empty();
    for file in [elsewhere.path("c.sh").display().to_string(), "target/c.sh".into()] {
        let sandbox = stopping("");
        sandbox.write("target/CACHEDIR.TAG", "");
        sandbox.write(&file, "WRONG=3");
        sandbox.replace("t.sh", ". ./lib.sh", &format!(". {file}; . ./lib.sh"));
        sandbox.parity("run --jobs 1", 130);
        sandbox.write(&file, "WRONG=9");
        sandbox.parity("run --resume", 1);
    }
}
