//! A worker's view of the arena. Only the regions of the running call's outputs and mutated inputs are ever writable.

use std::collections::{HashMap, HashSet, hash_map::Entry};
use std::sync::Arc;
use std::{io, ptr};

use opdock_abi::{Dim, raw};

use crate::error::{Error, Result, error};
use crate::ffi;
use crate::isolate::wire::{Lent, Location, Reply, Spec};
use crate::linux::memory::{Extent, Mapping, SharedFile};
use crate::tensor::Keyed;

/// Mapping a region again would fault each page in again, so this many stay between calls.
const MOST_KEPT: usize = 512;

pub(super) struct Memory {
    arena: SharedFile,
    /// A region is mapped once for reading and once for writing, so an input beside an output is still read-only.
    mappings: HashMap<(Extent, bool), Mapped>,
    /// The regions that can be written now.
    unlocked: HashSet<Extent>,
    request: u64,
    descriptors: Vec<Arc<Descriptor>>,
}

struct Mapped {
    mapping: Mapping,
    /// The last request that used it.
    request: u64,
}

struct Descriptor {
    raw: raw::Tensor,
    _geometry: (Vec<Dim>, Option<Vec<isize>>),
}

// SAFETY: a descriptor never changes, and only a kernel follows its pointers.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Memory {
    pub(super) fn new(arena: SharedFile) -> Self {
        Self { arena, mappings: HashMap::new(), unlocked: HashSet::new(), request: 0, descriptors: Vec::new() }
    }

    /// Ends the last request. What it wrote is the host's now, so a stray write must fault, unless `next` writes it too.
    pub(super) fn begin<'a>(&mut self, next: impl Iterator<Item = &'a Lent>) -> Result<()> {
        self.descriptors.clear();
        if self.mappings.len() > MOST_KEPT {
            self.forget_unused();
        }
        self.request += 1;
        for location in next.flat_map(|tensor| tensor.parts).flatten().filter(|location| location.writable) {
            self.mappings.entry((location.region, true)).and_modify(|mapped| mapped.request = self.request);
        }
        for region in self.unlocked.clone() {
            match self.mappings.get_mut(&(region, true)) {
                Some(mapped) if mapped.request == self.request => continue,
                // SAFETY: only kernels write to a worker's mappings.
                Some(mapped) => unsafe { mapped.mapping.set_writable(false) }.map_err(unmappable)?,
                None => {}
            }
            self.unlocked.remove(&region);
        }
        Ok(())
    }

    /// Maps a tensor, and describes it for a kernel until the next request.
    pub(super) fn open(
        &mut self,
        Lent { spec: Spec(spec), strides, count, flags, parts }: Lent,
    ) -> Result<*const raw::Tensor> {
        let shape = spec.dims().to_vec();
        let mut raw = raw::Tensor { shape: shape.as_ptr().cast(), count, flags, ..ffi::describe(&spec.spec_ref()) };
        raw.strides = strides.as_ref().map_or(ptr::null(), |strides| strides.as_ptr().cast());
        for (pointer, part) in [&mut raw.data, &mut raw.rows, &mut raw.columns].into_iter().zip(parts) {
            let nothing = ptr::without_provenance_mut(raw::ALIGNMENT);
            *pointer = part.map_or(Ok(nothing), |location| self.address(location)).map_err(unmappable)?.cast();
        }
        let descriptor = Arc::new(Descriptor { raw, _geometry: (shape, strides) });
        let raw = &raw const descriptor.raw;
        self.descriptors.push(descriptor);
        Ok(raw)
    }

    fn address(&mut self, location: Location) -> io::Result<*mut u8> {
        let start = self.map(location).or_else(|_| {
            // Old mappings may be what fills a limited address space.
            self.forget_unused();
            self.map(location)
        })?;
        Ok(start.wrapping_add(location.start))
    }

    fn map(&mut self, Location { region, writable, .. }: Location) -> io::Result<*mut u8> {
        let mapped = match self.mappings.entry((region, writable)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => {
                let mapping = Mapping::new(&self.arena, region, false)?;
                vacant.insert(Mapped { mapping, request: 0 })
            }
        };
        mapped.request = self.request;
        if writable && !self.unlocked.contains(&region) {
            // SAFETY: this takes no right away.
            unsafe { mapped.mapping.set_writable(true) }?;
            self.unlocked.insert(region);
        }
        Ok(mapped.mapping.start)
    }

    fn forget_unused(&mut self) {
        self.mappings.retain(|_, mapped| mapped.request == self.request);
        self.unlocked.retain(|&region| self.mappings.contains_key(&(region, true)));
    }

    /// What to tell the host of a fault at this address.
    pub(super) fn fault_at(&self, address: usize) -> Option<Reply> {
        let mut in_use = self.mappings.iter().filter(|(_, mapped)| mapped.request == self.request);
        in_use.find_map(|((region, _), mapped)| {
            Some(Reply::Fault { region: region.offset, displacement: mapped.mapping.displacement(address)? })
        })
    }
}

fn unmappable(cause: io::Error) -> Error {
    error!(OutOfMemory, "the worker cannot map a tensor: {cause}")
}
