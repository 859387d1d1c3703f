//! A quicker way to describe a DLPack tensor that is just like an earlier one, but for where it lies.

use std::slice;

use super::dlpack::{Descriptor, row_major_strides};
use crate::{Access, Device, TensorView};

/// The view of an aligned, row-major CPU tensor, with all that its descriptor said but the address.
pub struct Template {
    header: [u8; 16],
    /// `view` points into it.
    shape: Vec<usize>,
    strides: Vec<isize>,
    /// The bits of an address that must be zero.
    misalignment: usize,
    /// Above it, the tensor's end would wrap around.
    highest_address: usize,
    /// Its data may dangle, so it is handed out only after it has been moved.
    view: TensorView<'static>,
}

impl Template {
    /// There is none for any other tensor, nor for one that is empty or wrong.
    ///
    /// # Safety
    /// As for [`Descriptor::view`].
    pub unsafe fn of(tensor: &Descriptor, access: Access) -> Option<Self> {
        if tensor.device().ok()? != Device::Cpu {
            return None;
        }
        // SAFETY: the caller vouches for it.
        let seen = unsafe { tensor.view(access) }.ok().filter(|view| view.is_plain() && !view.is_empty())?;
        // SAFETY: the caller vouches for it, and `view` has checked its rank.
        let (shape, strides) = unsafe { tensor.shape_and_strides() };
        // An axis of size 1 may have any stride, and the next tensor from this source will have the same.
        let strides = if strides.is_empty() { row_major_strides(shape) } else { strides.to_vec() };
        let shape = shape.to_vec();
        // SAFETY: this is `seen` with a copy of its shape, which stays where it is, and unchanged, while `self` lasts.
        let view = unsafe {
            let shape = slice::from_raw_parts(shape.as_ptr(), shape.len());
            TensorView::from_raw(seen.as_ptr(), seen.element(), Device::Cpu, shape, None, access).ok()?
        };
        let misalignment = view.dtype().size() - 1;
        let highest_address = usize::MAX - view.byte_count();
        Some(Self { header: tensor.header(), shape, strides, misalignment, highest_address, view })
    }

    /// What [`Descriptor::view`] would give, with this template's access, if `tensor` is of its kind.
    ///
    /// # Safety
    /// As for [`Descriptor::view`], for as long as the view is used. The view must not be replaced with another.
    #[inline(always)]
    pub unsafe fn describe(&mut self, tensor: &Descriptor) -> Option<&mut TensorView<'static>> {
        if tensor.header() != self.header {
            return None;
        }
        for axis in 0..self.shape.len() {
            // SAFETY: the ranks are equal. The caller vouches for that many sizes and strides, unless they are null.
            let is_same = unsafe {
                !tensor.shape.is_null()
                    && *tensor.shape.add(axis) == self.shape[axis]
                    && (tensor.strides.is_null() || *tensor.strides.add(axis) == *self.strides.get_unchecked(axis))
            };
            if !is_same {
                return None;
            }
        }
        let data = tensor.checked_data()?;
        if data.addr() > self.highest_address || data.addr() & self.misalignment != 0 {
            return None;
        }
        // SAFETY: the view is plain, the tensor has its dtype, device and shape, and the caller vouches for its memory.
        unsafe { self.view.move_to(data) };
        Some(&mut self.view)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::DType;
    use crate::tensor::Keyed;

    /// A dtype, the size and stride of each axis, whether the strides are given, and an offset in bytes.
    fn description() -> impl Strategy<Value = (DType, Vec<(usize, isize)>, bool, usize)> {
        let axes = prop::collection::vec((0..3usize, 1..3isize), 0..3);
        (prop::sample::select(&[DType::U8, DType::I16, DType::F16]), axes, any::<bool>(), 0..4usize)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_declines_or_gives_the_general_view(a in description(), b in description(), field in 0..4) {
            let mut second = a.clone();
            match field {
                0 => second.0 = b.0,
                1 => second.1 = b.1,
                2 => second.2 = b.2,
                _ => second.3 = b.3,
            }
            let memory = [0u64; 8];
            let parts = [&a, &second].map(|each| each.1.iter().copied().unzip::<_, _, Vec<_>, Vec<_>>());
            let [first, second] = [(&a, &parts[0]), (&second, &parts[1])].map(|(each, (shape, strides))| {
                let data = memory.as_ptr().cast_mut().wrapping_byte_add(each.3).cast();
                let mut tensor = Descriptor::new(data, each.0, Device::Cpu, shape, strides);
                tensor.strides = if each.2 { tensor.strides } else { std::ptr::null() };
                tensor
            });
            let facts = |view: &TensorView| (view.key(), view.span(), view.as_ptr(), view.shape().to_vec());
            // SAFETY: both lie within `memory`, and their shapes and strides are in `parts`.
            unsafe {
                if let Some(mut template) = Template::of(&first, Access::ReadOnly) {
                    prop_assert!(template.describe(&first).is_some());
                    if let Some(view) = template.describe(&second) {
                        prop_assert_eq!(facts(view), facts(&second.view(Access::ReadOnly).unwrap()));
                    }
                }
            }
        }
    }
}
