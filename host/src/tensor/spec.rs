//! A tensor's type, without its data.

use std::borrow::Cow;
use std::fmt;

use opdock_abi::{DType, Device, Dim, ElementType, Layout};
use smallvec::SmallVec;

use super::Key;

pub(crate) type Shape = SmallVec<[Dim; 8]>;

/// The shape, element type, layout and device of a tensor: all that inference works on.
///
/// ```
/// use opdock_host::{DType, TensorSpec};
///
/// assert_eq!(TensorSpec::new([2, 3], DType::F32).to_string(), "f32 [2, 3]");
/// ```
#[derive(Debug, PartialEq)]
pub struct TensorSpec {
    pub(crate) shape: Shape,
    pub(crate) element: ElementType,
    pub(crate) layout: Layout,
    pub(crate) device: Device,
}

impl TensorSpec {
    /// A dense tensor on the CPU.
    pub fn new(shape: impl IntoIterator<Item = impl Into<Dim>>, element: impl Into<ElementType>) -> Self {
        let shape = shape.into_iter().map(Into::into).collect();
        Self { shape, element: element.into(), layout: Layout::Dense, device: Device::Cpu }
    }

    /// The same in another layout.
    #[must_use]
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The same on another device.
    #[must_use]
    pub fn with_device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The size of each axis, which may be a symbol or depend on the data.
    pub fn dims(&self) -> &[Dim] {
        &self.shape
    }

    /// The size of each axis, if all are known.
    #[inline]
    pub fn shape(&self) -> Option<&[usize]> {
        let known = self.shape.iter().all(|dim| dim.as_size().is_some());
        // SAFETY: a `Dim` is a transparent `i64`, which has the layout of `usize` on the 64-bit targets that we build for.
        known.then(|| unsafe { std::slice::from_raw_parts(self.shape.as_ptr().cast(), self.shape.len()) })
    }

    /// The kind of the elements.
    pub fn dtype(&self) -> DType {
        self.element.dtype()
    }

    /// The dtype with its scale and zero point.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Dense, or which sparse format.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Where the data is.
    pub fn device(&self) -> Device {
        self.device
    }
}

/// Written by hand, as a derived one would clone the sizes one by one.
impl Clone for TensorSpec {
    #[inline]
    fn clone(&self) -> Self {
        Self { shape: SmallVec::from_slice(&self.shape), ..*self }
    }
}

const _: () = assert!(size_of::<usize>() == size_of::<Dim>(), "opdock needs a 64-bit target");

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec_ref().fmt(f)
    }
}

/// A [`TensorSpec`] that borrows its sizes where it can, so that planning a call copies none.
pub struct SpecRef<'a> {
    pub(crate) dims: Cow<'a, [Dim]>,
    pub(crate) element: ElementType,
    pub(crate) layout: Layout,
    pub(crate) device: Device,
}

impl SpecRef<'_> {
    #[inline]
    pub(crate) fn dims(&self) -> &[Dim] {
        &self.dims
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.element.dtype()
    }

    pub(crate) fn to_spec(&self) -> TensorSpec {
        let Self { element, layout, device, .. } = *self;
        TensorSpec { shape: Shape::from_slice(&self.dims), element, layout, device }
    }
}

impl fmt::Display for SpecRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.layout != Layout::Dense {
            write!(f, "{} ", self.layout)?;
        }
        write!(f, "{} {:?}", self.element, self.dims())?;
        if self.device != Device::Cpu {
            write!(f, " on {}", self.device)?;
        }
        Ok(())
    }
}

/// What planning needs to know of anything that stands for a tensor. No other crate can name it, which seals [`Describe`].
pub trait Keyed {
    fn key(&self) -> Key;

    fn spec_ref(&self) -> SpecRef<'_>;
}

/// A tensor or a [`TensorSpec`]: anything that a call can be planned for.
pub trait Describe: Keyed {
    /// Its shape, element type, layout and device.
    fn spec(&self) -> TensorSpec {
        self.spec_ref().to_spec()
    }
}

impl Keyed for TensorSpec {
    fn key(&self) -> Key {
        let plain = self.layout == Layout::Dense;
        self.shape().map_or(Key::UNKNOWN, |shape| Key::tensor(shape, self.dtype(), self.layout, self.device, plain))
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        let Self { element, layout, device, .. } = *self;
        SpecRef { dims: Cow::Borrowed(&self.shape), element, layout, device }
    }
}

impl Describe for TensorSpec {}

impl<T: Keyed> Keyed for &T {
    #[inline]
    fn key(&self) -> Key {
        T::key(self)
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        T::spec_ref(self)
    }
}

impl<T: Describe> Describe for &T {}
