//! Nothing of a trainer outlives `parity`, and `nohup` keeps both alive.

use nix::sys::signal::{Signal, kill};

use crate::support::{Running, Sandbox, assert_has, trainer_pair};

/// Starts a child that has left its parent, its session and its environment.
const ESCAPE: &str = "(setsid env -i /bin/sh -c ': > escaped; exec /bin/sleep 900' &)
    until [ -e escaped ]; do sleep 0.01; done\n";

fn escaping(then: &str) -> Sandbox {
    let sandbox = Sandbox::with(&trainer_pair("t", "command = ['sh', 't.sh', '{out}']"));
    sandbox.write("t.sh", [ESCAPE, then].concat());
    sandbox
}

#[test]
fn no_child_outlives_a_command_that_ends() {
    let sandbox = escaping("sh metrics.sh $1 2.5 2.25");
    sandbox.parity("run", 0);
    assert_eq!(sandbox.processes(), []);
}

#[test]
fn no_child_outlives_parity_however_that_is_ended() {
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGHUP] {
        let sandbox = escaping("sleep 900");
        let run = sandbox.start("run");
        sandbox.wait_for("escaped");
        kill(run.pid(), signal).unwrap();
        sandbox.assert_no_process_is_left();
        run.kill();
    }
}

#[test]
fn a_trainer_that_ignores_the_request_to_end_is_killed() {
    let sandbox = escaping("trap '' TERM; touch deaf; sleep 900");
    let run = sandbox.start("run");
    sandbox.wait_for("deaf");
    run.kill();
    sandbox.assert_no_process_is_left();
}

#[test]
fn a_hangup_does_not_stop_a_run_under_nohup() {
    let sandbox = Sandbox::new();
    sandbox.write("parity.toml", sandbox.gate("gate"));
    let words = [env!("CARGO_BIN_EXE_parity"), "run", "--device", "cpu"];
    let run = Running::start(sandbox.program("nohup").args(words));
    sandbox.wait_for("gate.waiting");
    for process in sandbox.processes() {
        // A `sleep` of the gate may have ended since.
        let _ = kill(process, Signal::SIGHUP);
    }
    sandbox.write("gate.open", "");
    assert_has(&run.exits(0).stdout, "1 passed");
}

#[test]
fn a_command_that_cannot_start_or_is_killed_says_so() {
    Sandbox::with(&trainer_pair("t", "command = ['no-such-program']"))
        .cannot_judge("cannot start `no-such-program`");
    escaping("kill -KILL $$").cannot_judge("SIGKILL");
}
