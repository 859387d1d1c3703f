//! Tensors with known bytes all around them, on any device.

use std::ops::Range;

use opdock_host::{
    Access, DType, Device, ElementType, Error, ErrorKind, Result, Stream, Tensor, TensorView, linux::probe::Fenced,
};

/// On each side of a tensor. It keeps the tensor as aligned as a fresh allocation.
const GUARD_BYTES: usize = 4096;

/// How a tensor's elements lie in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Placement {
    #[default]
    Contiguous,
    /// Aligned for an element, but not for a vector of them.
    OffsetByAnElement,
    OffsetByAByte,
    ColumnMajor,
    Reversed,
    /// Every other element.
    Gapped,
    /// Contiguous rows, with this many elements more after each of them, and after each group of them.
    SpacedRows {
        gap: usize,
    },
    /// Contiguous rows, with negative strides in the other axes.
    ReversedRows,
    /// Contiguous rows, with the other axes in column-major order.
    SwappedRows,
    /// Contiguous, with one end at memory that cannot even be read. On a CUDA device it is an allocation of its own.
    Fenced {
        at_end: bool,
    },
    /// With stride 0 in the first axis, where the values repeat along it.
    Broadcast,
}

/// What happened to memory that a call should have left alone.
pub enum Damage {
    /// An input's element, at this row-major position.
    Element(usize),
    /// A byte this far before the tensor.
    Before(usize),
    /// A byte this far past the tensor's end.
    After(usize),
    /// A byte between the elements of a strided tensor.
    Between,
}

/// The memory of one dense tensor, with a record of what it held.
pub struct Guarded {
    block: Tensor,
    before: Tensor,
    extent: Range<usize>,
    /// Where each element starts in the block, unless they are contiguous.
    offsets: Option<Vec<usize>>,
    element_size: usize,
    access: Access,
}

/// A tensor to place.
pub struct Request<'a> {
    pub shape: &'a [usize],
    pub element: ElementType,
    pub device: Device,
    /// The row-major bytes of its elements. With none, they are `fill` too.
    pub contents: Option<&'a [u8]>,
    pub access: Access,
    pub placement: Placement,
    pub fill: u8,
}

impl Guarded {
    /// The tensor to give to a call, and the means to look at its memory afterwards.
    pub fn place(request: &Request) -> Result<(Tensor, Self)> {
        let &Request { shape, element, device, contents, access, placement, fill } = request;
        let (size, count) = (element.dtype().size(), shape.iter().product::<usize>());
        let [lead, trail] = match placement {
            Placement::Fenced { .. } if device != Device::Cpu && count > 0 => [0, 0],
            Placement::Fenced { at_end: true } if device == Device::Cpu => [GUARD_BYTES, 0],
            Placement::Fenced { at_end: false } if device == Device::Cpu => [0, GUARD_BYTES],
            _ => [GUARD_BYTES; 2],
        };
        let start = lead
            + match placement {
                Placement::OffsetByAnElement => size,
                Placement::OffsetByAByte => 1,
                _ => 0,
            };
        let strides = strides(request).filter(|_| count > 0);
        let backwards = shape.iter().zip(strides.iter().flatten()).filter(|(_, stride)| **stride < 0);
        let first =
            start + size * backwards.map(|(length, stride)| (length - 1) * stride.unsigned_abs()).sum::<usize>();
        let offsets = strides.as_ref().map(|strides| offsets(shape, strides, first, size));
        let extent = start..offsets.iter().flatten().max().map_or(start + count * size, |last| last + size);

        // A driver need align an allocation only as far as its size is.
        let rounding = if device != Device::Cpu && trail > 0 { GUARD_BYTES } else { 1 };
        let mut bytes = vec![fill; (extent.end + trail).next_multiple_of(rounding)];
        match (contents, &offsets) {
            (Some(contents), None) => bytes[extent.clone()].copy_from_slice(contents),
            (Some(contents), Some(offsets)) => {
                offsets
                    .iter()
                    .zip(contents.chunks(size))
                    .for_each(|(&at, one)| bytes[at..][..size].copy_from_slice(one));
            }
            (None, _) => {}
        }

        let before = Tensor::from_vec(&[bytes.len()], bytes)?;
        let block = match placement {
            Placement::Fenced { at_end } if device == Device::Cpu => fenced_copy(before.bytes()?, at_end)?,
            _ => before.to_device(device)?,
        };
        // SAFETY: every element lies within `extent`, in the block that the tensor keeps alive. We only read the block,
        // and only once the call that was given the tensor has returned.
        let tensor = unsafe {
            let data = block.as_ptr().byte_add(first);
            Tensor::from_view(
                TensorView::from_raw(data, element, device, shape, strides.as_deref(), access)?,
                block.clone(),
            )
        };
        Ok((tensor, Self { block, before, extent, offsets, element_size: size, access }))
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    /// Puts back what a block on a CUDA device held.
    pub fn restore(&self, stream: &Stream) -> Result<()> {
        let block = &self.block;
        if block.device() == Device::Cpu {
            return Ok(());
        }
        // SAFETY: this is the block, which no call is using, and whose uses on the device the host keeps in order.
        let mut view = unsafe {
            TensorView::from_raw(
                block.as_ptr(),
                block.element(),
                block.device(),
                block.shape(),
                None,
                Access::ReadWrite,
            )
        }?;
        stream.copy_into(&self.before, &mut view.to_mut())
    }

    /// The first change to what was not the call's to write.
    pub fn damage(&self) -> Result<Option<Damage>> {
        let after =
            if self.block.device() == Device::Cpu { self.block.clone() } else { self.block.to_device(Device::Cpu)? };
        let (before, after) = (self.before.bytes()?, after.bytes()?);
        let changed = |range: Range<usize>| {
            (before[range.clone()] != after[range.clone()]).then(|| range.filter(|&at| before[at] != after[at]))
        };
        let Range { start, end } = self.extent;
        if let Some(at) = changed(end..before.len()).and_then(|mut changed| changed.next()) {
            return Ok(Some(Damage::After(at - end)));
        }
        if let Some(at) = changed(0..start).and_then(|mut changed| changed.next_back()) {
            return Ok(Some(Damage::Before(start - at)));
        }

        let size = self.element_size;
        let Some(mut changed) = changed(start..end) else { return Ok(None) };
        Ok(match (&self.offsets, self.access) {
            (None, Access::ReadOnly) => changed.next().map(|at| Damage::Element((at - start) / size)),
            (None, _) => None,
            (Some(offsets), Access::ReadOnly) => changed.next().map(|at| {
                let owner = offsets.iter().position(|&offset| (offset..offset + size).contains(&at));
                owner.map_or(Damage::Between, Damage::Element)
            }),
            (Some(offsets), _) => {
                let mut undone = after.to_vec();
                offsets.iter().for_each(|&at| undone[at..][..size].copy_from_slice(&before[at..][..size]));
                (undone != before).then_some(Damage::Between)
            }
        })
    }
}

fn fenced_copy(bytes: &[u8], at_end: bool) -> Result<Tensor> {
    let pages = Fenced::new(bytes.len()).map_err(|cause| Error::new(ErrorKind::OutOfMemory, cause.to_string()))?;
    let start = if at_end { pages.end().wrapping_sub(bytes.len()) } else { pages.start() };
    let shape = [bytes.len()];
    // SAFETY: the pages have at least these bytes, nothing else has them, and the tensor keeps them alive.
    unsafe {
        start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        let view = TensorView::from_raw(start.cast(), DType::U8.into(), Device::Cpu, &shape, None, Access::ReadWrite)?;
        Ok(Tensor::from_view(view, pages))
    }
}

/// In elements, unless the tensor is contiguous.
fn strides(request: &Request) -> Option<Vec<isize>> {
    let shape = request.shape;
    let product = |sizes: &[usize]| sizes.iter().product::<usize>() as isize;
    let each = |stride: &dyn Fn(usize) -> isize| Some((0..shape.len()).map(stride).collect());
    match request.placement {
        Placement::ColumnMajor => each(&|axis| product(&shape[..axis])),
        Placement::Reversed => each(&|axis| -product(&shape[axis + 1..])),
        Placement::Gapped => each(&|axis| 2 * product(&shape[axis + 1..])),
        Placement::SpacedRows { gap } => {
            each(&|axis| shape[axis + 1..].iter().rfold(1, |inner, size| inner * size + gap) as isize)
        }
        Placement::ReversedRows => each(&|axis| if axis + 1 == shape.len() { 1 } else { -product(&shape[axis + 1..]) }),
        Placement::SwappedRows => each(&|axis| {
            if axis + 1 == shape.len() { 1 } else { product(&shape[..axis]) * product(&shape[shape.len() - 1..]) }
        }),
        Placement::Broadcast if request.access == Access::ReadOnly => {
            let contents = request.contents.filter(|contents| !contents.is_empty())?;
            let mut slices = contents.chunks(contents.len() / shape.first()?);
            let first = slices.next()?;
            if slices.any(|slice| slice != first) {
                return None;
            }
            each(&|axis| if axis == 0 { 0 } else { product(&shape[axis + 1..]) })
        }
        _ => None,
    }
}

/// The byte offset of each element, in row-major order.
fn offsets(shape: &[usize], strides: &[isize], first: usize, size: usize) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![first], |outer, (&length, &stride)| {
        let along =
            |base: usize| (0..length as isize).map(move |at| base.wrapping_add_signed(at * stride * size as isize));
        outer.into_iter().flat_map(along).collect()
    })
}
