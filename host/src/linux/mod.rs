//! All that is particular to Linux. A port to another system would write this module anew, and change no other.
//!
//! What is public here is for opdock's own front ends, and may change in any release.

pub(crate) mod elf;
pub mod fork;
pub mod loader;
pub(crate) mod memory;
pub(crate) mod note;
mod origin;
pub mod probe;
mod proc;
pub mod process;
pub(crate) mod replace;
pub(crate) mod socket;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

pub use memory::prefer_huge_pages;

pub(crate) fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}
