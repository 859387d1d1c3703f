//! The entries of the function table through which an inference hook answers.
//!
//! Every function that a plugin calls is unsafe for one reason: its arguments must be as `opdock.h` describes.

use std::cell::RefCell;

use opdock_abi::manifest::Hook;
use opdock_abi::raw::{self, Status};
use opdock_abi::{Device, Dim, DimOp, ElementType, Layout, MAX_RANK, MAX_TENSORS};

use super::messages::contain;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{Algebra, Shape};

/// One answer of an inference hook.
#[derive(Clone, Debug)]
pub(crate) enum HookAnswer {
    Device(Device),
    Shape(Shape),
    Element(ElementType),
    Layout(Layout),
}

impl HookAnswer {
    /// The hook that may give it.
    pub(crate) fn hook(&self) -> Hook {
        match self {
            Self::Device(_) => Hook::Device,
            Self::Shape(_) => Hook::Shape,
            Self::Element(_) => Hook::DType,
            Self::Layout(_) => Hook::Format,
        }
    }
}

pub(super) unsafe fn read_shape(start: *const i64, rank: u32) -> Result<Shape> {
    ensure!(rank as usize <= MAX_RANK, Limit, "it gave a shape of rank {rank}; the limit is {MAX_RANK}");
    ensure!(rank == 0 || !start.is_null(), Contract, "it gave a null shape");
    // SAFETY: the pointer has `rank` sizes.
    Ok((0..rank as usize).map(|axis| Dim::from_raw(unsafe { *start.add(axis) })).collect())
}

/// What a running hook has said so far.
pub(super) struct Inference<'a, 'b> {
    pub(super) algebra: &'a mut Algebra<'b>,
    pub(super) answers: Vec<HookAnswer>,
    pub(super) failure: Option<Error>,
}

/// Runs a service for a hook. A failure is kept, to be reported when the hook returns.
unsafe fn assist(frame: *const raw::Infer, service: impl FnOnce(&mut Inference<'_, '_>) -> Result<()>) -> Status {
    // SAFETY: `frame` is one of ours that is still running on this thread, and its `host_data` is the inference.
    let inference = unsafe { &*(*frame).host_data.cast::<RefCell<Inference<'_, '_>>>() };
    let Ok(mut inference) = inference.try_borrow_mut() else { return raw::ERROR_HOST };
    let Err(failure) = contain(|| service(&mut inference)) else { return raw::OK };
    inference.failure.get_or_insert(failure);
    raw::ERROR_HOST
}

unsafe fn answer(frame: *const raw::Infer, answer: Result<HookAnswer>) -> Status {
    let service = |inference: &mut Inference<'_, '_>| {
        ensure!(inference.answers.len() < MAX_TENSORS, Limit, "it gave more than {MAX_TENSORS} answers");
        answer.map(|answer| inference.answers.push(answer))
    };
    // SAFETY: the plugin passes its frame.
    unsafe { assist(frame, service) }
}

pub(super) unsafe extern "C" fn answer_device(frame: *const raw::Infer, device: raw::Device) -> Status {
    let known = Device::from_raw(device).ok_or_else(|| error!(Contract, "it gave an unknown device, {device:?}"));
    // SAFETY: the plugin passes its frame.
    unsafe { answer(frame, known.map(HookAnswer::Device)) }
}

pub(super) unsafe extern "C" fn answer_shape(frame: *const raw::Infer, shape: *const i64, rank: u32) -> Status {
    // SAFETY: the plugin passes its frame and a shape.
    unsafe { answer(frame, read_shape(shape, rank).map(HookAnswer::Shape)) }
}

pub(super) unsafe extern "C" fn answer_dtype(
    frame: *const raw::Infer,
    dtype: raw::DType,
    quantization: raw::Quantization,
) -> Status {
    let known = ElementType::from_raw(dtype, quantization);
    let known = known.ok_or_else(|| error!(Contract, "it gave an unknown dtype, {dtype:?} with {quantization:?}"));
    // SAFETY: the plugin passes its frame.
    unsafe { answer(frame, known.map(HookAnswer::Element)) }
}

pub(super) unsafe extern "C" fn answer_format(frame: *const raw::Infer, format: u32, index_bits: u32) -> Status {
    let known = Layout::from_raw(format, index_bits);
    let known =
        known.ok_or_else(|| error!(Contract, "it gave an unknown format, {format} with {index_bits}-bit indices"));
    // SAFETY: the plugin passes its frame.
    unsafe { answer(frame, known.map(HookAnswer::Layout)) }
}

pub(super) unsafe extern "C" fn dim_apply(
    frame: *const raw::Infer,
    op: u32,
    a: i64,
    b: i64,
    result: *mut i64,
) -> Status {
    // SAFETY: the plugin passes its frame, and a place for the answer.
    unsafe {
        assist(frame, |inference| {
            let op = DimOp::from_raw(op).ok_or_else(|| error!(Contract, "it asked for an unknown operation, {op}"))?;
            inference.algebra.apply(op, Dim::from_raw(a), Dim::from_raw(b)).map(|dim| *result = dim.to_raw())
        })
    }
}

pub(super) unsafe extern "C" fn dim_require_equal(frame: *const raw::Infer, a: i64, b: i64, equal: *mut u32) -> Status {
    let (a, b) = (Dim::from_raw(a), Dim::from_raw(b));
    // SAFETY: the plugin passes its frame, and a place for the answer.
    unsafe { assist(frame, |inference| inference.algebra.require_equal(a, b).map(|holds| *equal = holds.into())) }
}

pub(super) unsafe extern "C" fn dim_value(frame: *const raw::Infer, dim: i64, value: *mut i64) -> Status {
    // SAFETY: the plugin passes its frame, and a place for the answer.
    unsafe { assist(frame, |inference| inference.algebra.value(Dim::from_raw(dim)).map(|number| *value = number)) }
}
