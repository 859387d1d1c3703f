//! The host's one error type.

use std::{fmt, sync::Arc};

/// A result whose error is the host's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Declares the enum, and `KINDS`, which has each kind at the position that is its number.
macro_rules! with_list {
    ($(#[$attribute:meta])+ pub enum $name:ident { $($(#[$doc:meta])+ $kind:ident,)+ }) => {
        $(#[$attribute])+ pub enum $name { $($(#[$doc])+ $kind,)+ }
        pub(crate) const KINDS: &[$name] = &[$($name::$kind),+];
    };
}

with_list! {
    /// What kind of thing went wrong.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub enum ErrorKind {
        /// The operating system refused something, such as reading a file.
        Io,
        /// A file is no library that this machine can load, or no plugin, or its manifest is wrong.
        InvalidPlugin,
        /// A plugin or a stored file is of a version that this host cannot use.
        Incompatible,
        /// Another plugin has that name already, or a bare name fits several ops.
        Conflict,
        /// No plugin, op or version has that name.
        NotFound,
        /// An argument or param is missing, unknown, or has the wrong type, dtype or format.
        WrongType,
        /// An argument or param has the right type, but a wrong value, shape or device.
        WrongValue,
        /// The op has no kernel for these devices, formats and dtypes.
        NoKernel,
        /// The code that the call needs was left out of this build of the plugin.
        Trimmed,
        /// A kernel or hook reported a failure.
        Failed,
        /// The plugin panicked. It can still be called.
        Panicked,
        /// An isolated plugin's worker crashed or exited. The next call starts another.
        Crashed,
        /// A call passed its deadline, or an isolated plugin its timeout. A busy worker was killed, and the next call starts another.
        TimedOut,
        /// A plugin, or an embedder's allocator, broke its contract.
        Contract,
        /// Memory could not be allocated.
        OutOfMemory,
        /// A stated limit was passed.
        Limit,
        /// This host cannot do that here.
        Unsupported,
        /// No usable CUDA driver is installed, or this process was forked after it had used CUDA.
        NoDriver,
        /// The CUDA driver is older than the host, or a plugin's PTX, needs.
        OldDriver,
        /// There is no device with this ordinal.
        NoDevice,
        /// Some kernel that was queued earlier faulted. The device is unusable until the process exits.
        DeviceFault,
        /// This cannot be done while a stream is being captured in a CUDA graph.
        Capture,
        /// The CUDA driver reported another error.
        Driver,
        /// The caller gave up on the call. An isolated plugin's busy worker was killed, and the next call starts another.
        Cancelled,
    }
}

/// A failure, with the op and argument that it concerns.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    op: Option<String>,
    argument: Option<String>,
    message: String,
}

impl Error {
    /// An error of the embedder's own, as from an [`Allocator`](crate::Allocator).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, op: None, argument: None, message: message.into() }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The op, as `plugin::op`.
    pub fn op(&self) -> Option<&str> {
        self.0.op.as_deref()
    }

    /// The name of the input, output or param at fault.
    pub fn argument(&self) -> Option<&str> {
        self.0.argument.as_deref()
    }

    /// The cause, without the op's name before it.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Names the op, unless the error already comes from another.
    #[cold]
    #[doc(hidden)]
    pub fn in_op(mut self, op: impl fmt::Display) -> Self {
        // The op that notices a device's fault is seldom the one that caused it.
        if self.kind() != ErrorKind::DeviceFault {
            Arc::make_mut(&mut self.0).op.get_or_insert_with(|| op.to_string());
        }
        self
    }

    /// Blames an argument. `role` is `input`, `output` or `param`.
    #[cold]
    #[doc(hidden)]
    pub fn about(mut self, role: &str, name: &str) -> Self {
        if matches!(self.kind(), ErrorKind::DeviceFault | ErrorKind::Cancelled | ErrorKind::TimedOut) {
            return self;
        }
        Arc::make_mut(&mut self.0).argument = Some(name.into());
        self.within(format_args!("{role} `{name}`"))
    }

    /// Puts a place before the message.
    #[cold]
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{place}: {}", details.message);
        self
    }

    #[cold]
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.op() {
            Some(op) => write!(f, "{op}: {}", self.message()),
            None => f.write_str(self.message()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};

/// Joins items with commas.
pub(crate) fn comma_list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Says that no `what` is called `name`, and suggests the nearest of `known` or lists them.
#[cold]
pub(crate) fn unknown_name<'a>(
    kind: ErrorKind,
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Error {
    const MOST_LISTED: usize = 20;

    let mut known: Vec<_> = known.into_iter().collect();
    known.sort_unstable();
    known.dedup();
    let scored = known.iter().map(|each| (strsim::jaro_winkler(&name.to_lowercase(), &each.to_lowercase()), each));
    let hint = match scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!("; did you mean `{nearest}`?"),
        None if known.is_empty() => "; there are none".into(),
        None if known.len() <= MOST_LISTED => format!("; expected one of {}", comma_list(known)),
        None => String::new(),
    };
    Error::new(kind, format!("unknown {what} `{name}`{hint}"))
}
