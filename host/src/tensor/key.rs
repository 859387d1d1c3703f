//! All that planning depends on in one argument, packed so that a call can be matched to a plan in one comparison.

use opdock_abi::{DType, Device, IndexType, Layout};

/// Equal keys mean equal arguments, exactly: this is no hash. What does not fit has a key that is not
/// [known](Key::is_known), and tells only whether it is plain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64, u64);

const KIND: u64 = 0b111;
const TENSOR: u64 = 1;
const IN_PLACE: u64 = 1 << 3;
const PLAIN: u64 = 1 << 4;
const ROWS: u64 = 1 << 9;

impl Key {
    /// A quantized tensor, or one with very long axes. Keys alone never match a plan that has one.
    pub(crate) const UNKNOWN: Self = Self(0, 0);
    pub(crate) const ABSENT: Self = Self(2, 0);
    pub(crate) const ALLOCATE: Self = Self(3, 0);

    #[inline]
    pub(crate) fn list(length: usize) -> Self {
        Self(4, length as u64)
    }

    /// `plain` is for a dense, contiguous and aligned tensor, which any kernel takes as it is.
    #[inline(always)]
    pub(crate) fn tensor(shape: &[usize], dtype: DType, layout: Layout, device: Device, plain: bool) -> Self {
        let bits = bits_per_size(shape.len());
        let pack = |packed: u128, &size: &usize| (size >> bits == 0).then_some(packed << bits | size as u128);
        let sizes = if shape.len() <= 12 { shape.iter().try_fold(0, pack) } else { None };
        let device = match device {
            Device::Cpu => Some(0),
            Device::Cuda(index) if index < 255 => Some(u64::from(index) + 1),
            _ => None,
        };
        let plain = if plain { PLAIN } else { 0 };
        let (Some(sizes), Some(device), false) = (sizes, device, dtype.is_quantized()) else { return Self(plain, 0) };
        let layout = (layout.format() as u64) << 1 | u64::from(layout.index_type() == Some(IndexType::I64));
        let types = layout << 5 | (dtype as u64) << 10 | (shape.len() as u64) << 16 | device << 24;
        Self(TENSOR | plain | types | (sizes as u64) << 32, (sizes >> 32) as u64)
    }

    #[inline]
    pub(crate) fn in_place(self) -> Self {
        Self(self.0 | IN_PLACE, self.1)
    }

    /// Marks an aligned tensor that has gaps, whose last axis is contiguous and whose elements are all distinct.
    #[inline]
    pub(super) fn with_rows(self, has_rows: bool) -> Self {
        if has_rows && self.is_known() { Self(self.0 | ROWS, self.1) } else { self }
    }

    /// Whether a kernel that takes rows takes it as it is. It does not if the tensor is also its output.
    pub(crate) fn has_rows(self) -> bool {
        self.0 & (ROWS | IN_PLACE) == ROWS
    }

    pub(crate) fn is_known(self) -> bool {
        self.0 & KIND != 0
    }

    pub(crate) fn is_plain(self) -> bool {
        self.0 & PLAIN != 0
    }

    /// The shape of a known tensor.
    #[inline]
    pub(crate) fn sizes(self) -> impl Iterator<Item = usize> {
        let (rank, packed) = (usize::from((self.0 >> 16) as u8), u128::from(self.1) << 32 | u128::from(self.0 >> 32));
        let bits = bits_per_size(rank);
        (0..rank).rev().map(move |place| (packed >> (place * bits)) as usize & ((1 << bits) - 1))
    }

    /// The dtype of a known tensor.
    #[inline]
    pub(crate) fn dtype(self) -> DType {
        DType::KNOWN[(self.0 >> 10) as usize & 0x3f]
    }

    /// One word of it, for [`slot`](Self::slot).
    #[inline]
    pub(crate) fn digest(self) -> u64 {
        self.0.wrapping_add(self.1)
    }

    /// As [`digest`](Self::digest), of all but a tensor's sizes and how it lies.
    #[inline]
    pub(crate) fn digest_of_kind(self) -> u64 {
        self.0 & u64::from(u32::MAX) & !(PLAIN | ROWS)
    }

    /// Spreads digests over a cache whose slots are counted in `bits`.
    #[inline]
    pub(crate) fn slot(digest: u64, bits: u32) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

        (digest.wrapping_mul(GOLDEN_RATIO) >> (64 - bits)) as usize
    }
}

/// A shape has 96 bits.
#[inline]
fn bits_per_size(rank: usize) -> usize {
    match rank {
        0..=3 => 32,
        4..=6 => 16,
        _ => 8,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn description() -> impl Strategy<Value = (Vec<usize>, DType, Layout, Device, bool)> {
        let size = prop::sample::select(vec![0, 1, 255, 256, 65_535, 65_536, (1 << 32) - 1, 1 << 32]);
        let layouts =
            vec![Layout::Dense, Layout::Coo(IndexType::I32), Layout::Coo(IndexType::I64), Layout::Csr(IndexType::I32)];
        let devices = vec![Device::Cpu, Device::Cuda(0), Device::Cuda(254), Device::Cuda(255), Device::Cuda(256)];
        let (dtype, layout) = (prop::sample::select(DType::KNOWN), prop::sample::select(layouts));
        (prop::collection::vec(size, 0..9), dtype, layout, prop::sample::select(devices), any::<bool>())
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn changing_any_one_thing_changes_a_known_key(a in description(), b in description(), field in 0..5) {
            let mut changed = a.clone();
            match field {
                0 => changed.0 = b.0,
                1 => changed.1 = b.1,
                2 => changed.2 = b.2,
                3 => changed.3 = b.3,
                _ => changed.4 = b.4,
            }
            let [before, after] = [&a, &changed].map(|d| Key::tensor(&d.0, d.1, d.2, d.3, d.4));
            prop_assert!(!before.is_known() || (before == after) == (a == changed));
        }

        #[test]
        fn a_known_key_gives_back_its_shape_and_dtype((shape, dtype, layout, device, plain) in description()) {
            let key = Key::tensor(&shape, dtype, layout, device, plain);
            prop_assert!(!key.is_known() || (key.sizes().collect::<Vec<_>>(), key.dtype()) == (shape, dtype));
        }
    }
}
