//! The fast path that skips placing and finishing, for a few dense CPU tensors. `fast_paths.rs` says when it may.
//!
//! All of it is inlined into the caller, where the number and kind of arguments are known and the loops fold away.

use std::{hint, ptr};

use opdock_abi::{Device, Layout, raw};

use super::context::Asked;
use super::fast_paths;
use crate::error::Result;
use crate::ffi::{Launcher, Services};
use crate::plan::{Origin, OutputPlace, Plan, Takes};
use crate::tensor::{Key, Keyed};
use crate::{Argument, Borrowed, BoundOp, Input, Output, Outputs, Tensor};

const MOST_INPUTS: usize = 6;
const MOST_OUTPUTS: usize = 4;

/// What a call must look like, laid out for comparing, and a frame that lacks only its tensors.
///
/// Each method gives `None` for a call that is not the planned one.
#[derive(Clone)]
pub(super) struct Shortcut {
    pub(super) op_id: u64,
    arity: u32,
    /// The same, or one that no call has if the op mutates an input, which a plain call must not.
    plain_arity: u32,
    /// The positions of the mutated inputs that are present.
    mutated: Vec<usize>,
    keys: [Key; MOST_INPUTS + MOST_OUTPUTS],
    /// For each output in place, the input that it stands for.
    reuses: [u8; MOST_OUTPUTS],
    /// The outputs to allocate.
    fresh: Vec<OutputPlace>,
    launcher: Launcher,
    places: Places,
}

/// The last call's tensors. The place of an absent one is never written, and stays null.
#[derive(Clone)]
struct Places {
    inputs: [*const raw::Tensor; MOST_INPUTS],
    outputs: [*const raw::Tensor; MOST_OUTPUTS],
}

// SAFETY: the pointers are followed only by the call that has just written them.
unsafe impl Send for Places {}
// SAFETY: as above.
unsafe impl Sync for Places {}

impl Shortcut {
    /// # Safety
    /// The plan and the launcher must be those of the op with this id. The keys of a plan that is not reusable match other
    /// tensors too, so its shortcut must be offered only the call that was planned.
    #[inline]
    pub(super) unsafe fn new(plan: &Plan, op_id: u64, launcher: &Launcher) -> Option<Self> {
        let is_small =
            plan.inputs.len() <= MOST_INPUTS && plan.outputs.len() <= MOST_OUTPUTS && plan.list_lengths.is_empty();
        if !(is_small && plan.device == Device::Cpu) || plan.is_idle() {
            return None;
        }
        let suits = |key: Key, takes| {
            key.is_plain()
                || key.has_rows() && takes != Takes::Contiguous
                || [Key::ABSENT, Key::ALLOCATE].contains(&key)
        };
        let is_dense = |place: &OutputPlace| place.spec.as_ref().is_none_or(|spec| spec.layout == Layout::Dense);
        let (input_keys, output_keys) = plan.keys_by_role();
        let is_direct = input_keys.iter().zip(&plan.inputs).all(|(&key, place)| suits(key, place.takes))
            && output_keys.iter().zip(&plan.outputs).all(|(&key, place)| suits(key, place.takes))
            && plan.outputs.iter().all(|place| is_dense(place) && !place.by_kernel);
        if !is_direct {
            return None;
        }
        let mut shortcut = Self {
            op_id,
            arity: plan.arity,
            plain_arity: if plan.mutates { u32::MAX } else { plan.arity },
            mutated: Vec::new(),
            keys: [Key::UNKNOWN; _],
            reuses: [0; _],
            fresh: Vec::new(),
            launcher: *launcher,
            places: Places { inputs: [ptr::null(); _], outputs: [ptr::null(); _] },
        };
        shortcut.keys[..plan.keys.len()].copy_from_slice(&plan.keys);
        for (input, place) in plan.inputs.iter().enumerate() {
            if let Origin::InPlace(output) = place.origin {
                shortcut.reuses[output] = input as u8;
            }
            if place.mutated && place.origin != Origin::Absent {
                shortcut.mutated.push(place.argument);
            }
        }
        for place in plan.outputs.iter().filter(|place| place.spec.is_some() && !place.given) {
            shortcut.fresh.reserve_exact(1);
            shortcut.fresh.push(place.clone());
        }
        Some(shortcut)
    }

    /// Spares the next call the check that it is of the planned op.
    ///
    /// # Safety
    /// The plan must have been made for `op`.
    #[inline(always)]
    pub(super) unsafe fn assume_op(&mut self, op: &BoundOp) -> &mut Self {
        // SAFETY: a shortcut has the id of its plan's op.
        unsafe { hint::assert_unchecked(self.op_id == op.id()) };
        self
    }

    /// Runs a call that allocates nothing. It must skip the outputs that it does not mention.
    #[inline(always)]
    pub(super) fn run_into(&mut self, asked: Asked<'_>) -> Option<Result<()>> {
        if asked.tensors.outputs.iter().any(|output| matches!(output, Output::Allocate)) {
            return None;
        }
        self.recognize(asked, self.plain_arity)?;
        // SAFETY: the call was recognized, mutates nothing, and has no outputs but the given ones.
        Some(unsafe { self.launch(asked) })
    }

    /// Runs a call that allocates one output, unless that comes from an embedder's allocator.
    #[inline(always)]
    pub(super) fn run_one(&mut self, asked: Asked<'_>) -> Option<Result<Tensor>> {
        self.recognize(asked, self.plain_arity)?;
        let ([place], None) = (&*self.fresh, asked.options.workspace.allocator) else { return None };
        let tensor = self.places.allocate(place)?;
        // SAFETY: the call was recognized, mutates nothing, and its only other output is a new tensor of the planned type.
        Some(unsafe { self.launch(asked) }.map(|()| tensor))
    }

    /// Runs any call, unless its outputs come from an embedder's allocator.
    #[inline(always)]
    pub(super) fn run(&mut self, asked: Asked<'_>) -> Option<Result<Outputs<Tensor>>> {
        if asked.options.workspace.allocator.is_some() && !self.fresh.is_empty() {
            return None;
        }
        self.recognize(asked, self.arity)?;
        for &position in &self.mutated {
            let Argument::One(Borrowed::Exclusive(mutated)) = asked.borrows.get(position)? else { return None };
            let is_apart = |(other, input): (usize, &Input<'_>)| {
                other == position || input.as_slice().iter().all(|view| view.is_apart_from(mutated.view))
            };
            if !mutated.writable || !asked.tensors.inputs.iter().enumerate().all(is_apart) {
                return None;
            }
        }
        let mut outputs = Outputs::absent(self.launcher.frame.output_count as usize);
        for place in &self.fresh {
            outputs.set(place.argument, Argument::One(self.places.allocate(place)?));
        }
        // SAFETY: the call was recognized, each mutated input was just checked, and each other output is a new tensor.
        Some(unsafe { self.launch(asked) }.map(|()| outputs))
    }

    /// Fills in the caller's tensors if they are of the planned types and shapes, and lie as planned, with each output
    /// writable and apart from all else. An output in another tensor's gaps is rare, and is left to the general steps.
    #[inline(always)]
    fn recognize(&mut self, Asked { op, tensors, .. }: Asked<'_>, arity: u32) -> Option<()> {
        if self.op_id != op.id() || arity != tensors.arity() || !fast_paths::is_way_clear() {
            return None;
        }
        let places = &mut self.places;
        for (index, input) in tensors.inputs.iter().enumerate() {
            match (input, *self.keys.get(index)?) {
                (Argument::One(view), key) if view.key() == key => *places.inputs.get_mut(index)? = view.descriptor(),
                (Argument::Absent, Key::ABSENT) => {}
                _ => return None,
            }
        }
        for (index, output) in tensors.outputs.iter().enumerate() {
            let given = match (output, *self.keys.get(tensors.inputs.len() + index)?) {
                (Output::Given(given), key) if given.writable && given.key() == key => given.view,
                (Output::InPlace(given), key) if given.writable && given.key().in_place() == key => {
                    *places.inputs.get_mut(usize::from(*self.reuses.get(index)?))? = given.view.descriptor();
                    given.view
                }
                (Output::Skip, Key::ABSENT) | (Output::Allocate, Key::ALLOCATE) => continue,
                _ => return None,
            };
            for input in tensors.inputs {
                if matches!(input, Argument::One(view) if view.spans_overlap(given)) {
                    return None;
                }
            }
            for other in &tensors.outputs[..index] {
                if matches!(other, Output::Given(other) | Output::InPlace(other) if other.view.spans_overlap(given)) {
                    return None;
                }
            }
            *places.outputs.get_mut(index)? = given.descriptor();
        }
        Some(())
    }

    /// # Safety
    /// [`recognize`](Self::recognize) must have just filled the places for `op`, and the fresh outputs must be there too.
    /// Each mutated input must be ours to write, and apart from the other inputs.
    #[inline(always)]
    unsafe fn launch(&mut self, Asked { op, options, .. }: Asked<'_>) -> Result<()> {
        options.check_cancellation().map_err(|stop| op.blame(stop))?;
        let Places { inputs, outputs } = &self.places;
        let services = Services::new(op, options);
        // SAFETY: the launcher is `op`'s, which is borrowed, and the caller vouches for the places.
        let outcome = unsafe { self.launcher.launch(inputs.as_ptr(), outputs.as_ptr(), &services) };
        outcome.map_err(|failure| op.blame(failure))
    }
}

impl Places {
    /// A failure is left for the general steps to meet again, and to report.
    #[inline(always)]
    fn allocate(&mut self, place: &OutputPlace) -> Option<Tensor> {
        #[inline(never)]
        fn new(place: &OutputPlace) -> Option<Tensor> {
            let spec = place.spec.as_ref()?;
            Tensor::dirty(spec.shape()?, spec.element, Device::Cpu, None).ok()
        }

        let tensor = Tensor::spare(place.key).or_else(|| new(place))?;
        *self.outputs.get_mut(place.argument)? = tensor.descriptor();
        Some(tensor)
    }
}
