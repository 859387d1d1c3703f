//! A plugin's exports, read once into tables of our own.

use std::sync::Arc;
use std::{ptr, slice};

use abi_stable::{abi_stability::check_layout_compatibility, type_layout::TypeLayout};
use opdock_abi::manifest::{Export, Manifest, OpSchema, Table};
use opdock_abi::{LinkedPlugin, MAX_DOCUMENT_BYTES, raw};

use super::messages;
use super::table::HOST;
use crate::cpu::float_mode;
use crate::error::{Result, ensure, error};
use crate::library::{AbiVersion, Exported};
use crate::linux::loader::Library;

/// A plugin whose code is mapped into this process.
pub(crate) struct NativePlugin {
    pub(crate) manifest: Manifest,
    pub(crate) exported: Exported,
    /// One for each op of the manifest.
    pub(crate) ops: Vec<NativeOp>,
}

/// An op's functions, which agree with its schema.
pub(crate) struct NativeOp {
    pub(super) functions: raw::Op,
    /// One for each kernel of the schema.
    pub(super) kernels: Arc<[raw::Kernel]>,
    /// Whether the plugin is known to be written in Rust.
    pub(super) is_rust: bool,
}

// SAFETY: `opdock.h` lets a host call a plugin's functions from any thread, and their data never changes.
unsafe impl Send for NativeOp {}
// SAFETY: as above.
unsafe impl Sync for NativeOp {}

impl NativePlugin {
    /// # Safety
    /// `library` must keep the contract of `opdock.h` for `version`, of our major version.
    pub(crate) unsafe fn of_library(library: &Library, version: AbiVersion) -> Result<Self> {
        // SAFETY: the contract gives these symbols these types.
        let (entry, layout) = unsafe {
            (library.symbol::<raw::EntryFn>(raw::ENTRY_SYMBOL), library.symbol::<raw::LayoutFn>(raw::LAYOUT_SYMBOL))
        };
        let is_rust = layout.is_some();
        // Another minor version has other structs, which `struct_size` takes care of.
        if let (Some(layout), AbiVersion::CURRENT) = (layout, version) {
            // SAFETY: the function returns a static `TypeLayout`, which `abi_stable` keeps stable.
            if let Some(layout) = unsafe { layout().cast::<TypeLayout>().as_ref() } {
                compare_layouts(layout)?;
            }
        }
        let entry = entry.ok_or_else(|| error!(InvalidPlugin, "the loader finds no `{}` in it", raw::ENTRY_SYMBOL))?;
        // SAFETY: the caller vouches for the library, which stays mapped.
        Self::enter(unsafe { LinkedPlugin::new(entry) }, is_rust)
    }

    pub(crate) fn link(plugin: LinkedPlugin) -> Result<Self> {
        Self::enter(plugin, true)
    }

    fn enter(plugin: LinkedPlugin, is_rust: bool) -> Result<Self> {
        let mut exports = ptr::null();
        // SAFETY: whoever made the `LinkedPlugin` vouched for the entry point, and for all that it hands out below.
        let status = float_mode::preserve(|| unsafe { plugin.entry()(&HOST, &mut exports) });
        messages::check(status).map_err(|failure| failure.within("its registration failed"))?;

        // SAFETY: as above.
        let exports = unsafe { read_array(exports, 1, raw::Plugin::FIRST_SIZE, raw::Plugin::EMPTY) }?[0];
        let length = exports.manifest_length;
        ensure!(length <= MAX_DOCUMENT_BYTES, Limit, "its manifest has {length} bytes; the limit is 16 MiB");
        ensure!(!exports.manifest.is_null(), InvalidPlugin, "it has no manifest");
        // SAFETY: as above, and the pointer is not null.
        let json = unsafe { slice::from_raw_parts(exports.manifest, length) };
        let (exported, Export { manifest, ops, kernels, .. }) = Exported::read(json)?;

        let listed = ops.counted;
        let in_table = exports.op_count as usize;
        ensure!(listed == in_table, InvalidPlugin, "its manifest has {listed} ops, and its table {in_table}");
        // SAFETY: as above.
        let functions = unsafe { read_table(exports.ops, &ops, raw::Op::FIRST_SIZE, raw::Op::EMPTY) }?;
        let ops = functions.into_iter().zip(&manifest.ops).zip(&kernels).map(|((functions, schema), kernels)| {
            // SAFETY: as above.
            unsafe { NativeOp::read(functions, schema, kernels, is_rust) }
                .map_err(|failure| failure.within(format_args!("op `{}`", schema.name)))
        });
        Ok(Self { ops: ops.collect::<Result<_>>()?, exported, manifest })
    }
}

impl NativeOp {
    /// # Safety
    /// `functions` must come from a plugin that keeps the contract.
    unsafe fn read(functions: raw::Op, schema: &OpSchema, table: &Table, is_rust: bool) -> Result<Self> {
        if schema.trimmed {
            return Ok(Self { functions: raw::Op::EMPTY, kernels: Arc::default(), is_rust });
        }
        let (listed, exported) = (table.counted, functions.kernel_count as usize);
        ensure!(listed == exported, InvalidPlugin, "the manifest has {listed} kernels, and the table {exported}");
        ensure!(schema.hooks.is_empty() || functions.infer.is_some(), InvalidPlugin, "it has hooks, but no `infer`");
        match (schema.stateful, functions.create_state) {
            (true, None) => return Err(error!(InvalidPlugin, "it is `stateful`, but has no `create_state`")),
            (false, Some(_)) => return Err(error!(InvalidPlugin, "it has `create_state`, but is not `stateful`")),
            _ => {}
        }
        // SAFETY: the contract gives `kernels` an entry for each kernel that the plugin's manifest lists.
        let kernels = unsafe { read_table(functions.kernels, table, raw::Kernel::FIRST_SIZE, raw::Kernel::EMPTY) }?;
        let complete =
            kernels.iter().zip(&schema.kernels).all(|(kernel, schema)| schema.trimmed || kernel.run.is_some());
        ensure!(complete, InvalidPlugin, "a kernel has no `run`");
        Ok(Self { functions, kernels: kernels.into(), is_rust })
    }
}

/// Copies the entries that the manifest has.
///
/// # Safety
/// As for [`read_array`], with a struct for each entry of `table`.
unsafe fn read_table<T: Copy>(first: *const T, table: &Table, least_size: u32, empty: T) -> Result<Vec<T>> {
    // SAFETY: the caller vouches for the array.
    let entries = unsafe { read_array(first, table.kept.len(), least_size, empty) }?;
    Ok(entries.into_iter().zip(&table.kept).filter_map(|(entry, kept)| kept.then_some(entry)).collect())
}

/// Copies structs that start with their `struct_size`. Fields that the plugin lacks stay as in `empty`, and those that we
/// lack are skipped.
///
/// # Safety
/// Unless null, `first` must point to `count` such structs, each as large as the first says.
unsafe fn read_array<T: Copy>(first: *const T, count: usize, least_size: u32, empty: T) -> Result<Vec<T>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    ensure!(!first.is_null(), InvalidPlugin, "one of its tables is null");
    // SAFETY: there is at least one struct, and it starts with its size.
    let stride = unsafe { first.cast::<u32>().read_unaligned() };
    ensure!(stride >= least_size, InvalidPlugin, "a `struct_size` is {stride}, and must be at least {least_size}");
    let read = |index: usize| {
        let (mut item, stride) = (empty, stride as usize);
        // SAFETY: the bytes lie within struct `index`, and within `item`, whose fields accept any bits.
        unsafe {
            ptr::copy_nonoverlapping(
                first.cast::<u8>().add(index * stride),
                (&raw mut item).cast(),
                stride.min(size_of::<T>()),
            )
        };
        item
    };
    Ok((0..count).map(read).collect())
}

fn compare_layouts(theirs: &'static TypeLayout) -> Result<()> {
    check_layout_compatibility(raw::layout(), theirs).into_result().map_err(|report| {
        // The whole report runs to hundreds of lines.
        tracing::debug!("{report}");
        error!(Incompatible, "its structs have another layout than ABI {}, which its stamp claims", AbiVersion::CURRENT)
    })
}

#[cfg(test)]
mod tests {
    use super::read_array;

    /// A struct as three minor versions have it: its size, then one, two or three fields.
    #[test]
    fn structs_of_an_older_and_a_newer_minor_version_are_read() {
        let read = |words: &[u32]| {
            // SAFETY: `words` holds two structs, each as large as its first word says.
            unsafe { read_array(words.as_ptr().cast::<[u32; 3]>(), 2, 8, [12, 0, 0]) }
        };
        assert_eq!(read(&[8, 1, 8, 2]).unwrap(), [[8, 1, 0], [8, 2, 0]]);
        assert_eq!(read(&[16, 1, 2, 3, 16, 4, 5, 6]).unwrap(), [[16, 1, 2], [16, 4, 5]]);
        assert!(read(&[4, 4]).is_err());
    }
}
