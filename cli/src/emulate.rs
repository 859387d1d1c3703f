//! `--emulate`

use std::env;

use anyhow::Result;
use opdock_host::{Error, ErrorKind, cuda};

/// Set to 1, it stands for the flag. That is how worker processes get it.
const VARIABLE: &str = "OPDOCK_EMULATE";

/// Goes with every result that the emulator has a part in.
pub const LABEL: &str = "emulated: the CUDA device was an emulator on the CPU, not a GPU";

#[derive(clap::Args)]
pub struct Flag {
    /// Make the CUDA device an emulator, which runs PTX on the CPU and reports faults in it
    #[arg(long)]
    emulate: bool,
}

impl Flag {
    /// # Safety
    /// The process must have only one thread.
    pub unsafe fn apply(flag: Option<&Self>) -> Result<()> {
        if flag.is_some_and(|flag| flag.emulate) {
            // SAFETY: no other thread can be reading the environment.
            unsafe { env::set_var(VARIABLE, "1") };
        }
        if is_asked_for() { Ok(cuda::emulate()?) } else { Ok(()) }
    }
}

/// What to add to the error's message, if the emulator is a way round it.
pub fn advice(error: &Error) -> &'static str {
    if error.kind() == ErrorKind::NoDriver { "; --emulate runs CUDA kernels on the CPU" } else { "" }
}

pub fn is_asked_for() -> bool {
    env::var_os(VARIABLE).is_some_and(|value| value == "1")
}
