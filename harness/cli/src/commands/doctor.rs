//! `parity doctor`: what this machine can run, and how to get what it lacks.

use parity_engine::{Diagnosis, Engine, Hardware, Options, TransportKind, diagnose};

use crate::args::TransportChoice;
use crate::console;
use crate::exit::{Exit, Result, could_not_run, unwritten};

/// A missing GPU is no failure. Something that is there and does not work is.
pub(super) fn doctor(choice: TransportChoice, ranks: usize) -> Result<Exit> {
    let (mut found, gpus) = (diagnose(), Hardware::cuda().ok());
    let transport = match choice {
        TransportChoice::Auto if gpus.is_some() && Hardware::check_nccl().is_ok() => {
            TransportKind::Nccl
        }
        TransportChoice::Auto | TransportChoice::Local => TransportKind::Local,
        TransportChoice::Nccl => TransportKind::Nccl,
        TransportChoice::Sockets => TransportKind::Sockets,
    };
    let logs = tempfile::tempdir().map_err(unwritten(&std::env::temp_dir()))?;
    let engine = Engine::open(Options::new(gpus.unwrap_or(Hardware::Cpu), logs.path().into()))
        .map_err(could_not_run)?;
    let outcome =
        engine.test_transport(transport, ranks).map_err(|error| error.to_string()).map(|()| {
            let version = engine
                .platform()
                .versions
                .remove("nccl")
                .map_or_else(String::new, |it| format!(" {it}"));
            format!("every collective is right on {ranks} ranks over {}{version}", transport.name())
        });
    found.push(Diagnosis { subject: "collectives", outcome });

    let is_broken =
        |it: &Diagnosis| it.outcome.is_err() && matches!(it.subject, "kernels" | "collectives");
    let row = |it: &Diagnosis| match &it.outcome {
        Ok(found) => vec![it.subject.into(), "ok".into(), found.clone()],
        Err(problem) => vec![
            it.subject.into(),
            if is_broken(it) { "FAILED" } else { "missing" }.into(),
            problem.clone(),
        ],
    };
    console::print(&console::table(&found.iter().map(row).collect::<Vec<_>>()))?;
    Ok(if found.iter().any(is_broken) { Exit::CouldNotRun } else { Exit::Passed })
}
