//! Which executable an engine starts its workers from.

use std::path::PathBuf;

use parity_engine::{Engine, Hardware, Options, TransportKind};

#[test]
fn without_a_worker_executable_only_local_arms_run() {
    let engine = Engine::with_worker(Options::new(Hardware::Cpu, PathBuf::new()), None).unwrap();
    engine.test_transport(TransportKind::Local, 2).unwrap();
    let error = engine.test_transport(TransportKind::Sockets, 2).unwrap_err().to_string();
    assert!(error.contains("name the `parity` executable"), "{error}");
}

#[test]
fn a_worker_executable_that_is_missing_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new(Hardware::Cpu, folder.path().join("logs"));
    let engine = Engine::with_worker(options, Some(folder.path().join("missing"))).unwrap();
    let error = engine.test_transport(TransportKind::Sockets, 2).unwrap_err().to_string();
    assert!(error.contains("cannot start the worker of rank 0"), "{error}");
}
