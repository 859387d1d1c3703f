//! Tensors that own their memory.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::{fmt, mem::ManuallyDrop, ops::Deref, ptr, slice};

use opdock_abi::{Device, ElementType, Layout};
use smallvec::SmallVec;
use triomphe::{Arc, UniqueArc};

use super::{Access, Describe, Element, Key, Keyed, Span, SpecRef, TensorMut, TensorView};
use super::{geometry, spares, structure::Share, view::check_length};
use crate::cpu::memory::Buffer;
use crate::cuda;
use crate::error::{Result, ensure};

/// A tensor that keeps its memory alive. Clones share it, and only the sole holder may write to it.
///
/// It has all the methods of a [`TensorView`].
///
/// ```
/// use opdock_host::{DType, Tensor};
///
/// let mut tensor = Tensor::zeros(&[2, 2], DType::F32)?;
/// tensor.as_mut_slice::<f32>()?[3] = 1.0;
/// assert_eq!(tensor.as_slice::<f32>()?, [0.0, 0.0, 0.0, 1.0]);
/// # Ok::<(), opdock_host::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(ManuallyDrop<Arc<Owned>>);

struct Owned {
    /// Points into the fields below, which never move or change.
    view: TensorView<'static>,
    /// The shape, and then any strides.
    geometry: SmallVec<[usize; 8]>,
    memory: Memory,
    /// Whether it joins the [`spares`] when its last holder lets go.
    is_reusable: bool,
}

thread_local! {
    /// Nothing else refers to any of these.
    static SPARES: spares::Slots<Arc<Owned>> = const { [const { Cell::new(None) }; _] };
}

/// What keeps an embedder's memory alive.
pub(crate) type Lender = std::sync::Arc<dyn Any + Send + Sync>;

enum Memory {
    /// Saves a second allocation for a few elements.
    Inline(InlineBytes),
    Pooled(Buffer),
    Device(#[expect(dead_code, reason = "held for its drop")] std::sync::Arc<cuda::Buffer>),
    Foreign(Lender),
}

impl Memory {
    /// Room for `bytes` on the CPU.
    #[inline(always)]
    fn on_cpu(bytes: usize, allocate: fn(usize) -> Result<Buffer>) -> Result<Self> {
        if bytes <= size_of::<InlineBytes>() {
            Ok(Self::Inline(InlineBytes::default()))
        } else {
            allocate(bytes).map(Self::Pooled)
        }
    }

    /// Where the elements start, if the host allocated them on the CPU.
    #[inline(always)]
    fn start(&self) -> Option<*mut u8> {
        match self {
            Self::Inline(bytes) => Some(bytes.0.get().cast()),
            Self::Pooled(buffer) => Some(buffer.as_ptr()),
            _ => None,
        }
    }
}

/// The address in a view that [`Tensor::assemble`] has yet to give its memory.
const NOWHERE: *mut std::ffi::c_void = ptr::without_provenance_mut(opdock_abi::raw::ALIGNMENT);

#[derive(Default)]
#[repr(align(16))]
struct InlineBytes(UnsafeCell<[u8; 32]>);

// SAFETY: the bytes are reached only through the tensor's view, which keeps readers and a writer apart.
unsafe impl Sync for InlineBytes {}
impl std::panic::RefUnwindSafe for Owned {}

impl Tensor {
    /// A dense tensor of zeros on the CPU. Large ones take no memory until they are written.
    pub fn zeros(shape: &[usize], element: impl Into<ElementType>) -> Result<Self> {
        Self::on_cpu(shape, element.into(), Buffer::zeroed)
    }

    /// A dense tensor of zeros in shared memory, which an isolated plugin reads and writes with no copy. It also reads
    /// any view of it with no copy, and so writes one that has whole pages to itself.
    ///
    /// It takes whole pages, a large one at once. A forked child shares it with its parent, and must not use it once
    /// the parent has dropped it.
    pub fn shared_zeros(shape: &[usize], element: impl Into<ElementType>) -> Result<Self> {
        let element = element.into();
        let size = element.dtype().size();
        let buffer = Buffer::shared_zeroed(geometry::element_count(shape, size)? * size)?;
        // SAFETY: the buffer has that many zeros, which are the tensor's alone.
        unsafe {
            let view =
                TensorView::from_raw(buffer.as_ptr().cast(), element, Device::Cpu, shape, None, Access::ReadWrite)?;
            Ok(Self::assemble(&view, Memory::Pooled(buffer)))
        }
    }

    /// A row-major copy of `data`.
    pub fn from_slice<T: Element>(shape: &[usize], data: &[T]) -> Result<Self> {
        TensorView::from_slice(shape, data)?.to_tensor()
    }

    /// A row-major tensor that takes over `data`, with no copy.
    pub fn from_vec<T: Element>(shape: &[usize], mut data: Vec<T>) -> Result<Self> {
        check_length(shape, &data)?;
        let start = data.as_mut_ptr().cast();
        // SAFETY: the vector has as many elements as `shape`, and moving it into the tensor does not move them.
        unsafe {
            let view = TensorView::from_raw(start, T::DTYPE.into(), Device::Cpu, shape, None, Access::ReadWrite)?;
            Ok(Self::from_view(view, data))
        }
    }

    /// A tensor over the embedder's memory, which `owner` keeps alive. `owner` may be dropped on any thread.
    ///
    /// # Safety
    /// What [`TensorView::from_raw`] asks of the view's data must hold until `owner` is dropped. Its shape and strides
    /// are copied.
    ///
    /// On a CUDA device, only [`Stream::submit`](crate::Stream::submit) and [`fetch`](crate::Stream::fetch) keep `owner`
    /// until their work is done. After an inline call or a copy, keep the tensor until then, or free its memory in the
    /// order of that stream.
    pub unsafe fn from_view(view: TensorView<'_>, owner: impl Any + Send + Sync) -> Self {
        // SAFETY: the caller vouches that `owner` keeps the data alive.
        unsafe { Self::assemble(&view, Memory::Foreign(std::sync::Arc::new(owner))) }
    }

    /// A dense tensor on `device` whose elements are initialized, to values that are not specified.
    #[inline]
    pub(crate) fn dirty(
        shape: &[usize],
        element: ElementType,
        device: Device,
        queue: Option<&std::sync::Arc<cuda::Queue>>,
    ) -> Result<Self> {
        match device {
            Device::Cpu => Self::dirty_on_cpu(shape, element),
            _ => Self::on_cuda(shape, element, device, queue),
        }
    }

    /// As [`dirty`](Self::dirty), if this thread has a tensor with this key to spare.
    #[inline(always)]
    pub(crate) fn spare(key: Key) -> Option<Self> {
        spares::take(&SPARES, key).filter(|spare| spare.view.key == key).map(|spare| Self(ManuallyDrop::new(spare)))
    }

    #[inline(never)]
    fn dirty_on_cpu(shape: &[usize], element: ElementType) -> Result<Self> {
        let key = Key::tensor(shape, element.dtype(), Layout::Dense, Device::Cpu, true);
        if let Some(spare) = Self::spare(key) {
            return Ok(spare);
        }
        let mut tensor = Self::on_cpu(shape, element, Buffer::dirty)?;
        let is_reusable = key.is_known() && tensor.len() * element.dtype().size() <= spares::LARGEST;
        let fields = tensor.sole_fields()?;
        // SAFETY: nothing else holds the fields, and nothing points to this one.
        unsafe { (*fields).is_reusable = is_reusable };
        Ok(tensor)
    }

    #[inline(never)]
    fn on_cuda(
        shape: &[usize],
        element: ElementType,
        device: Device,
        queue: Option<&std::sync::Arc<cuda::Queue>>,
    ) -> Result<Self> {
        let size = element.dtype().size();
        let work = cuda::Submission::on(device, queue)?;
        let buffer = work.allocate(geometry::element_count(shape, size)? * size)?;
        // SAFETY: the buffer has room for the elements, is the tensor's alone, and outlives the work queued on it.
        unsafe {
            let view = TensorView::from_raw(buffer.as_ptr(), element, device, shape, None, Access::ReadWrite)?;
            Ok(Self::assemble(&view, Memory::Device(buffer)))
        }
    }

    /// The owner of an embedder's device memory, which must outlive the work that a stream has queued on it.
    pub(crate) fn lender(&self) -> Option<Lender> {
        let (Memory::Foreign(lender), Device::Cuda(_)) = (&self.0.memory, self.device()) else { return None };
        let gpu = cuda::Gpu::of(self.device()).ok()?;
        let is_lent = |part: &TensorView<'_>| !part.is_empty() && cuda::Buffer::at(gpu, part.as_ptr()).is_none();
        (is_lent(self) || [self.rows(), self.columns()].iter().flatten().any(is_lent)).then(|| lender.clone())
    }

    #[inline]
    pub(crate) fn on_cpu(shape: &[usize], element: ElementType, allocate: fn(usize) -> Result<Buffer>) -> Result<Self> {
        let size = element.dtype().size();
        let bytes = geometry::element_count(shape, size)? * size;
        let memory = Memory::on_cpu(bytes, allocate)?;
        // SAFETY: `memory` has `bytes` initialized bytes that are the tensor's alone, and `assemble` points the view at
        // them before anything reads it.
        unsafe {
            let view = TensorView::from_raw(NOWHERE, element, Device::Cpu, shape, None, Access::ReadWrite)?;
            Ok(Self::assemble(&view, memory))
        }
    }

    /// # Safety
    /// `memory` must keep all that `view` points to alive, but for its shape and strides. If it is inline or pooled, the
    /// view is moved to its start, so it must be large enough for the view, which must be dense and contiguous.
    #[inline]
    unsafe fn assemble(view: &TensorView<'_>, memory: Memory) -> Self {
        let mut geometry = SmallVec::from_slice(view.shape());
        geometry.extend_from_slice(bytemuck::cast_slice(view.strides().unwrap_or_default()));
        // Allocating first lets the fields be written where they will stay.
        let mut place = UniqueArc::<Owned>::new_uninit();
        let fields: *mut Owned = place.as_mut_ptr().cast();
        // SAFETY: each field is written once. A view has no drop, and `memory` stands for the lifetime that its copy claims.
        let mut owned = unsafe {
            (&raw mut (*fields).view).copy_from_nonoverlapping(ptr::from_ref(view).cast(), 1);
            (&raw mut (*fields).geometry).write(geometry);
            (&raw mut (*fields).memory).write(memory);
            (&raw mut (*fields).is_reusable).write(false);
            UniqueArc::assume_init(place)
        };
        let Owned { view, geometry, memory, .. } = &mut *owned;
        let (shape, strides) = geometry.split_at(view.raw.rank as usize);
        view.raw.shape = shape.as_ptr().cast();
        if !strides.is_empty() {
            view.raw.strides = strides.as_ptr().cast();
        }
        if let Some(data) = memory.start().filter(|_| !view.is_empty()) {
            view.raw.data = data.cast();
            let start = view.raw.data.addr();
            view.span = Span { start, end: start + (view.span.end - view.span.start) };
        }
        Self(ManuallyDrop::new(owned.shareable()))
    }

    /// The same bytes as another element type with the same storage: `u8` as bool, or integers as quantized ones.
    pub fn with_element(self, element: impl Into<ElementType>) -> Result<Self> {
        let mut view = TensorView { access: self.access(), ..self.0.view };
        view.set_element(element.into())?;
        // SAFETY: the view is `self`'s, which moves into the new tensor. It is writable only if `self` has no clone.
        Ok(unsafe { Self::from_view(view, self) })
    }

    /// The right to write to this tensor. A call refuses it if the tensor has a clone or is read-only.
    #[inline]
    pub fn to_mut(&mut self) -> TensorMut<'_> {
        TensorMut { writable: self.access() == Access::ReadWrite, view: self }
    }

    /// A view of some of this contiguous tensor's elements that can be an output if the tensor can.
    pub fn strided_mut<'a>(
        &'a mut self,
        shape: &'a [usize],
        strides: &'a [isize],
        offset: usize,
    ) -> Result<TensorView<'a>> {
        self.restride(shape, strides, offset, self.access())
    }

    /// The bytes of a contiguous tensor on the CPU that has no clone, or of a sparse one's values.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let length = self.bytes()?.len();
        ensure!(self.access() == Access::ReadWrite, WrongValue, "the tensor is shared or read-only");
        // SAFETY: `bytes` vouches for the range, and `&mut self` with no clone makes it ours alone.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr().cast(), length) })
    }

    /// The elements of a contiguous tensor on the CPU that has no clone, or a sparse one's values.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_readable_as::<T>()?;
        self.bytes_mut().map(bytemuck::cast_slice_mut)
    }

    #[inline]
    pub(crate) fn access(&self) -> Access {
        if self.0.is_unique() { self.0.view.access } else { Access::ReadOnly }
    }

    /// Whether it was lent read-only, clones apart.
    pub(crate) fn is_read_only(&self) -> bool {
        self.0.view.access == Access::ReadOnly
    }

    /// Checks the structure that a kernel wrote, and notes whether it is sorted and unique.
    pub(crate) fn finish_structure(&mut self, share: Share) -> Result<()> {
        if self.layout() != Layout::Dense {
            let flags = self.check_structure(share)?;
            let fields = self.sole_fields()?;
            // SAFETY: nothing else holds the fields, and nothing points to this one.
            unsafe { (*fields).view.raw.flags = flags };
        }
        Ok(())
    }

    /// The fields of a tensor with no clone. A `&mut` to them all would invalidate the view's pointers into them.
    fn sole_fields(&mut self) -> Result<*mut Owned> {
        ensure!(self.0.is_unique(), Contract, "a new tensor is already shared");
        Ok(Arc::as_ptr(&self.0).cast_mut())
    }
}

impl Drop for Tensor {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let owned = unsafe { ManuallyDrop::take(&mut self.0) };
        if owned.is_reusable && owned.is_unique() {
            spares::keep(&SPARES, owned.view.key, owned);
        }
    }
}

impl Deref for Tensor {
    type Target = TensorView<'static>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0.view
    }
}

impl Keyed for Tensor {
    #[inline]
    fn key(&self) -> Key {
        self.0.view.key
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        self.0.view.spec_ref()
    }
}

impl Describe for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.view.fmt(f)
    }
}
