//! What the emulator reports.

use std::fmt;

/// Why a kernel was refused or stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The text is not PTX, or the launch does not suit the kernel.
    Invalid,
    /// The kernel uses something that the emulator lacks.
    Unsupported,
    /// An access outside the memory that the kernel may use, or a write to what it may only read.
    OutOfBounds,
    /// An access at an address that is no multiple of its size.
    Misaligned,
    /// A read of memory never written, or the use of a register that is not set or that a shuffle left undefined.
    Unwritten,
    /// Two threads use the same bytes, one writes them, and nothing orders the two.
    Race,
    /// A barrier or a warp's collective instruction that not all of its threads reach.
    Barrier,
    /// The kernel went past the limit on steps.
    Endless,
    /// A `trap`, or a failed `assert`.
    Trap,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Invalid => "an error",
            Self::Unsupported => "a feature that it lacks",
            Self::OutOfBounds => "an access out of bounds",
            Self::Misaligned => "a misaligned access",
            Self::Unwritten => "a read of memory never written",
            Self::Race => "a race",
            Self::Barrier => "a barrier that not all threads reach",
            Self::Endless => "a loop that does not end",
            Self::Trap => "a trap",
        })
    }
}

/// A thread of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thread {
    /// Its `blockIdx`.
    pub block: [u32; 3],
    /// Its `threadIdx`.
    pub index: [u32; 3],
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.index;
        write!(f, "thread ({x}, {y}, {z})")?;
        let [x, y, z] = self.block;
        write!(f, " of block ({x}, {y}, {z})")
    }
}

/// A fault, with as much of its place as is known.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// The kernel's name.
    pub kernel: Option<String>,
    /// The thread that met it.
    pub thread: Option<Thread>,
    /// The line of the PTX, from 1.
    pub line: Option<u32>,
    /// The kernel's argument that points into the memory concerned, from 0.
    pub argument: Option<usize>,
    /// The rest, in words.
    pub detail: String,
}

pub(crate) type Result<T, E = Box<Fault>> = std::result::Result<T, E>;

impl Fault {
    #[cold]
    pub(crate) fn new(kind: FaultKind, detail: impl Into<String>) -> Box<Self> {
        Box::new(Self { kind, kernel: None, thread: None, line: None, argument: None, detail: detail.into() })
    }

    pub(crate) fn invalid(detail: impl Into<String>) -> Box<Self> {
        Self::new(FaultKind::Invalid, detail)
    }

    pub(crate) fn unsupported(detail: impl Into<String>) -> Box<Self> {
        Self::new(FaultKind::Unsupported, detail)
    }

    /// Gives it a line, unless it has one.
    pub(crate) fn at_line(mut self: Box<Self>, line: u32) -> Box<Self> {
        self.line.get_or_insert(line);
        self
    }

    pub(crate) fn in_thread(mut self: Box<Self>, thread: Thread) -> Box<Self> {
        self.thread = Some(thread);
        self
    }

    pub(crate) fn in_kernel(mut self: Box<Self>, name: &str) -> Box<Self> {
        self.kernel = Some(name.into());
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(kernel) = &self.kernel {
            write!(f, " in kernel `{kernel}`")?;
        }
        if let Some(thread) = self.thread {
            write!(f, ", {thread}")?;
        }
        if let Some(line) = self.line {
            write!(f, ", at PTX line {line}")?;
        }
        write!(f, ": {}", self.detail)
    }
}

impl std::error::Error for Fault {}
