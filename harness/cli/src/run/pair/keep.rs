//! `--records`: a built-in arm's record folder, as another trainer would write it.

use std::path::Path;

use parity_schema::writer::RecordWriter;

use crate::run::arms::Run;

pub(super) fn keep_record(run: &Run, folder: &Path) -> std::io::Result<()> {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (_turn, record) = (ONE_AT_A_TIME.lock(), &run.record);
    let mut writer = RecordWriter::create(folder)?;
    for ((&step, &loss), &norm) in
        record.curve.steps.iter().zip(&record.curve.loss).zip(&record.curve.grad_norm)
    {
        writer.step(step, loss, norm)?;
    }
    std::fs::write(
        folder.join("digests.json"),
        format!("{:#}\n", serde_json::json!(record.digests)),
    )?;
    for (kind, source) in ["grads", "weights", "resume"]
        .into_iter()
        .flat_map(|it| run.folder.iter().map(move |from| (it, from)))
    {
        let Ok(files) = source.path().join(kind).read_dir() else { continue };
        // An earlier run's probes may be at other steps.
        for old in folder.join(kind).read_dir().into_iter().flatten().flatten() {
            if old.file_name().to_string_lossy().starts_with("step-") {
                std::fs::remove_file(old.path())?;
            }
        }
        std::fs::create_dir_all(folder.join(kind))?;
        for file in files.flatten() {
            std::fs::copy(file.path(), folder.join(kind).join(file.file_name()))?;
        }
    }
    Ok(())
}
