//! What concerns the whole process.

use std::ffi::c_char;
use std::io;

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::pointers;
use crate::status::{Status, guarded, wrong_value};

#[unsafe(no_mangle)]
extern "C" fn opdock_c_version() -> u32 {
    1000
}

#[unsafe(no_mangle)]
extern "C" fn opdock_set_num_threads(count: usize) {
    opdock_host::set_num_threads(count);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_log_to_stderr(filter: *const c_char) -> Status {
    guarded(|| {
        // SAFETY: the header asks for a string.
        let filter = unsafe { pointers::text(filter, "filter") }?;
        let targets: Targets = filter.parse().map_err(|_| wrong_value(format!("`{filter}` is no log filter")))?;
        let log = tracing_subscriber::registry().with(fmt::layer().with_writer(io::stderr)).with(targets);
        log.try_init().map_err(|_| wrong_value("the log has been started already"))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_run_worker() -> ! {
    // SAFETY: the header asks for this to be the first thing that a worker's program does.
    unsafe { opdock_host::run_worker() }
}
