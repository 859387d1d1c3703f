//! How a case can end.

use std::fmt;

use opdock_host::ErrorKind;
use serde::{Deserialize, Serialize};

/// A kind of finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Unwritten,
    OutOfBounds,
    InputChanged,
    #[serde(rename = "nondeterministic")]
    Repeat,
    Threads,
    Strides,
    InPlace,
    SkippedOutput,
    Format,
    Dtype,
    Device,
    Capture,
    Independence,
    Broadcast,
    Gradient,
    Reference,
    /// A hook or kernel gave the host an answer that it may not give.
    Contract,
    Panic,
    Crash,
    Hang,
    PanicAbort,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a case ended early.
pub enum Stop {
    /// The op does not take these inputs, which is no fault.
    Refused(String),
    Found(Fault, String),
}

pub type Outcome<T> = Result<T, Stop>;

impl Stop {
    /// Says how the call was made that found the fault.
    pub fn during(self, how: &str) -> Self {
        match self {
            Self::Found(fault, message) => Self::Found(fault, format!("{message}, when run {how}")),
            refused => refused,
        }
    }
}

impl From<opdock_host::Error> for Stop {
    fn from(error: opdock_host::Error) -> Self {
        let message = error.message().to_string();
        match error.kind() {
            ErrorKind::Panicked => Self::Found(Fault::Panic, message),
            ErrorKind::Contract | ErrorKind::Driver | ErrorKind::InvalidPlugin => Self::Found(Fault::Contract, message),
            ErrorKind::DeviceFault => Self::Found(Fault::Crash, message),
            _ => Self::Refused(message + crate::emulate::advice(&error)),
        }
    }
}

/// A tensor that cannot be made or read leaves nothing to test.
impl From<anyhow::Error> for Stop {
    fn from(error: anyhow::Error) -> Self {
        error.downcast::<opdock_host::Error>().map_or_else(|other| Self::Refused(other.to_string()), Self::from)
    }
}

pub fn unless_refused<T>(outcome: Outcome<T>) -> Outcome<Option<T>> {
    match outcome {
        Err(Stop::Refused(_)) => Ok(None),
        other => other.map(Some),
    }
}
