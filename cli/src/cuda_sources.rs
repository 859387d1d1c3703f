//! A project's `.cu` files. Cargo does not compile them: a plugin carries the PTX that lies beside each.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::stdio::complain;

const MAX_DEPTH: usize = 6;
/// A checkout or a copy writes a source and its PTX in any order, within this time.
const TOGETHER: Duration = Duration::from_secs(2);

/// The sources at or under `path`. It leaves out hidden folders and build products, and follows no link to a folder.
pub fn find(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    visit(path, MAX_DEPTH, &mut found)?;
    Ok(found)
}

fn visit(path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let is_source = |path: &Path| path.extension().is_some_and(|extension| extension == "cu");
    if !fs::metadata(path)?.is_dir() {
        found.extend(is_source(path).then(|| path.into()));
        return Ok(());
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name();
        let is_left_out = name.as_encoded_bytes().starts_with(b".") || name == "target" || name == "site-packages";
        if !entry.file_type()?.is_dir() {
            found.extend(Some(entry.path()).filter(|path| is_source(path)));
        } else if depth > 0 && !is_left_out {
            visit(&entry.path(), depth - 1, found)?;
        }
    }
    Ok(())
}

/// Goes by the files' times, which needs no compiler. `opdock ptx --check` is the exact test.
pub fn warn_of_stale_ptx(folder: &Path) {
    for source in find(folder).unwrap_or_default().iter().filter(|source| is_newer_than_its_ptx(source)) {
        complain!("warning: {} is newer than its PTX, which is what runs; run `opdock ptx`", source.display());
    }
}

/// Ends the warning for a source whose edit left its PTX as it was.
pub fn mark_current(source: &Path) {
    if is_newer_than_its_ptx(source) {
        // Where that is not allowed, only the warning stays.
        let _ = File::open(source.with_extension("ptx")).and_then(|ptx| ptx.set_modified(SystemTime::now()));
    }
}

fn is_newer_than_its_ptx(source: &Path) -> bool {
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified());
    match (modified(source), modified(&source.with_extension("ptx"))) {
        (Ok(edited), Ok(compiled)) => edited.duration_since(compiled).is_ok_and(|later| later > TOGETHER),
        _ => false,
    }
}
