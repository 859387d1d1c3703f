//! Writes the usage file that `OPDOCK_TRACE` names, at each first use, so that a crash loses nothing.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use opdock_abi::MAX_DOCUMENT_BYTES;
use opdock_abi::manifest::OpSchema;

use super::{Document, KernelUse, RegionUse, Usage};
use crate::error::{Error, Result, ensure, error};
use crate::linux::{fork::PerProcess, is_same_file, replace::Replacement};
use crate::lock;

const VARIABLE: &str = "OPDOCK_TRACE";

/// What this process has written, so that only a first use touches the file.
static WRITTEN: PerProcess<Mutex<Document>> = PerProcess::new();

/// The file to write, as it was named when the first kernel ran.
#[inline]
fn destination() -> Option<&'static Path> {
    static PATH: PerProcess<OnceLock<Option<PathBuf>>> = PerProcess::new();
    PATH.get().get_or_init(|| path::absolute(std::env::var_os(VARIABLE)?).ok()).as_deref()
}

pub(crate) fn is_tracing() -> bool {
    destination().is_some()
}

/// Notes that a kernel of `op` is about to run.
pub(crate) fn record_kernel(plugin: &str, op: &OpSchema, kernel: usize) -> Result<()> {
    let Some(path) = destination() else { return Ok(()) };
    let used = KernelUse::new(plugin, op, &op.kernels[kernel]);
    record(path, used, |document| &mut document.kernels)
}

/// Notes that a kernel of `plugin` has entered a region.
pub(crate) fn record_region(plugin: &str, key: &str) -> Result<()> {
    let Some(path) = destination() else { return Ok(()) };
    record(path, RegionUse { plugin: plugin.into(), key: key.into() }, |document| &mut document.regions)
}

fn record<T: Ord + Clone>(path: &Path, used: T, set: fn(&mut Document) -> &mut BTreeSet<T>) -> Result<()> {
    let mut written = lock(WRITTEN.get());
    if !set(&mut written).contains(&used) {
        let merged = update(path, |document| set(document).insert(used.clone()));
        merged.map_err(|failure| failure.within(format_args!("cannot write {VARIABLE}={}", path.display())))?;
        set(&mut written).insert(used);
    }
    Ok(())
}

/// Reads the file and, if `change` says that it changed anything, replaces it, all under the file's lock.
fn update(path: &Path, change: impl FnOnce(&mut Document) -> bool) -> Result<()> {
    let locked = Locked::open(path)?;
    let mut bytes = Vec::new();
    (&locked.0).take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(io_error)?;
    let mut usage = if bytes.is_empty() { Usage::default() } else { Usage::from_bytes(&bytes)? };
    if change(&mut usage.0) { replace(path, &usage.to_bytes()?).map_err(io_error) } else { Ok(()) }
}

/// The file that a path names, with its lock held.
struct Locked(File);

impl Locked {
    fn open(path: &Path) -> Result<Self> {
        loop {
            let file = File::options().read(true).append(true).create(true).open(path).map_err(io_error)?;
            let opened = file.metadata().map_err(io_error)?;
            ensure!(opened.is_file(), Io, "it is not a regular file");
            match file.lock() {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome.map_err(io_error)?,
            }
            let locked = Self(file);
            // Whoever held the lock before may have put a new file in this one's place.
            if fs::metadata(path).is_ok_and(|named| is_same_file(&named, &opened)) {
                return Ok(locked);
            }
        }
    }
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut replacement, mut file) = Replacement::begin(path)?;
    file.write_all(bytes)?;
    replacement.finish(file)?;
    replacement.commit()
}

impl Drop for Locked {
    fn drop(&mut self) {
        // Closing is not enough: a child that was forked meanwhile shares the open file, and would keep the lock.
        let _ = self.0.unlock();
    }
}

fn io_error(cause: io::Error) -> Error {
    error!(Io, "{cause}")
}
