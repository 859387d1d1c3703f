//! The schema of a plugin: its ops, their arguments, params and kernels.
//!
//! A manifest crosses the boundary once, as JSON. Readers ignore fields that they do not know, and refuse an entry of
//! [`Manifest::requires`] that they do not know. An op or a kernel whose own `requires` is too new is skipped. Absent
//! fields take their [`Default`].

mod autocast;
mod backward;
mod example;
mod features;
mod independence;
mod later;
mod op;
mod param;
mod pattern;
mod validate;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use backward::{BackwardSource, BackwardWiring};
pub use example::{ExampleInput, ExampleSchema};
pub use independence::{Independence, IndependentAxis};
pub use later::{Export, SkippedOp, Table};
pub use op::{ArgSchema, Autocast, DeviceKind, Hook, KernelArg, KernelSchema, OpSchema};
pub use param::{ParamSchema, ParamType};
pub use pattern::{Axis, Expr, Pattern};

use crate::MAX_DOCUMENT_BYTES;
use later::Later;

/// The version of the manifest's format.
pub const FORMAT_VERSION: u32 = 1;

/// All that a host knows of a plugin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// [`FORMAT_VERSION`].
    pub manifest_version: u32,
    /// The plugin's name, the first part of `plugin::op`.
    pub name: String,
    /// The plugin's own version, for people.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: String,
    /// What the plugin is for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    /// Features newer than ABI 1.0 that the plugin cannot work without.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requires: Vec<String>,
    /// The plugin was built with `panic = "abort"`, so a panic in it ends the process.
    #[serde(default, skip_serializing_if = "is_default")]
    pub aborts_on_panic: bool,
    /// The ops, in the order of the plugin's table.
    pub ops: Vec<OpSchema>,
    /// Only in a plugin's own JSON: the ops that a host of ABI 1.0 must not see.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    later_ops: Vec<Later<OpSchema>>,
    /// The ops that are not in [`ops`](Self::ops), because they need a newer opdock.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped_ops: Vec<SkippedOp>,
    /// Parts of kernels that a trimmed build can leave out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub regions: Vec<RegionSchema>,
}

/// A named part of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RegionSchema {
    /// The compile-time key, unique in the plugin.
    pub key: String,
    /// The region was left out of this build.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trimmed: bool,
}

/// What is wrong with a manifest, a pattern or a param's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    message: String,
    too_new: bool,
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Invalid {}

impl Invalid {
    /// Whether a later version of opdock might read what this one cannot.
    #[doc(hidden)]
    pub fn is_too_new(&self) -> bool {
        self.too_new
    }

    fn new(message: String) -> Self {
        Self { message, too_new: false }
    }

    fn too_new(message: String) -> Self {
        Self { message, too_new: true }
    }

    fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

/// Returns an [`Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::manifest::Invalid::new(format!($($message)+)));
        }
    };
}
use require;

impl Manifest {
    /// Reads and validates a manifest. Where an argument lists no dtypes or formats, it gets those of its kernels.
    #[inline]
    pub fn from_json(json: &[u8]) -> Result<Self, Invalid> {
        Self::read(json).map(|export| export.manifest)
    }

    /// The same for the JSON that a plugin exports, which must also be safe to show to an older host.
    #[doc(hidden)]
    #[inline]
    pub fn from_export(json: &[u8]) -> Result<Export, Invalid> {
        let export = Self::read(json)?;
        export.check_hidden()?;
        Ok(export)
    }

    /// Generic, and reached only through inline functions, so that the parser is compiled in the crates that call it.
    /// Otherwise it would be a sixth of every plugin's first build.
    fn read(json: impl AsRef<[u8]>) -> Result<Export, Invalid> {
        /// What must be understood before the rest can be trusted to parse.
        #[derive(Deserialize)]
        struct Preamble {
            manifest_version: u32,
            #[serde(default)]
            requires: Vec<String>,
        }

        let json = json.as_ref();
        require!(json.len() <= MAX_DOCUMENT_BYTES, "the manifest has {} bytes; the limit is 16 MiB", json.len());
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let malformed = |error| Invalid::new(format!("malformed manifest: {error}"));

        let Preamble { manifest_version, requires } = serde_json::from_slice(json).map_err(malformed)?;
        if manifest_version != FORMAT_VERSION {
            let message = format!(
                "the manifest has format version {manifest_version}; this opdock reads version {FORMAT_VERSION}"
            );
            return Err(Invalid { message, too_new: manifest_version > FORMAT_VERSION });
        }
        features::check_known("the plugin", &requires)?;

        let mut export = Export::join(serde_json::from_slice(json).map_err(malformed)?);
        validate::complete_and_validate(&mut export.manifest)?;
        Ok(export)
    }

    /// The op with this name and version; with no version, the newest.
    pub fn op(&self, name: &str, version: Option<u32>) -> Option<&OpSchema> {
        let named = self.ops.iter().filter(|op| op.name == name);
        named.filter(|op| version.is_none_or(|version| op.version == version)).max_by_key(|op| op.version)
    }

    /// Whether `op` is the version that its bare name means.
    #[doc(hidden)]
    pub fn is_newest(&self, op: &OpSchema) -> bool {
        self.op(&op.name, None).is_some_and(|newest| newest.version == op.version)
    }

    /// The backward op that `op` names: the one with `op`'s own version if there is one, else the newest.
    pub fn backward_of(&self, op: &OpSchema) -> Option<&OpSchema> {
        find_backward(op, |name, version| self.op(name, version))
    }
}

/// The rule of [`Manifest::backward_of`]. `find` answers as [`Manifest::op`] does.
fn find_backward<'a, 'b>(
    op: &'a OpSchema,
    find: impl Fn(&'a str, Option<u32>) -> Option<&'b OpSchema>,
) -> Option<&'b OpSchema> {
    let name = op.backward.as_deref()?;
    find(name, Some(op.version)).or_else(|| find(name, None))
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
