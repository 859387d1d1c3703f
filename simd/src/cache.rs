//! Cache control: prefetching, and stores that go round the cache.

use std::marker::PhantomData;

use crate::{Caches, Simd, VectorFloat};

/// Streaming stores need this alignment, and write this many bytes.
pub const PIECE: usize = 16;

/// From this many bytes, what happens at the ends of a loop hardly counts.
const LONG: usize = 2048;

/// Asks the CPU to start loading `data`, which is read soon. Results never depend on it.
#[inline(always)]
pub fn prefetch<T>(data: &[T]) {
    for offset in (0..size_of_val(data)).step_by(64) {
        prefetch_line(data.as_ptr().wrapping_byte_add(offset));
    }
}

/// The same for the one cache line at any address.
#[inline(always)]
pub fn prefetch_line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, whatever the address, and every AArch64 CPU has it.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Fills a slice from front to back: each [`map`](crate::map) appends to it.
///
/// An ordinary store first reads its cache line from memory. Where the output is too large to stay
/// in the cache, a writer avoids that read, which is a third of the traffic of a simple kernel.
#[derive(Debug)]
pub struct Writer<'a, T> {
    unwritten: &'a mut [T],
    streams: bool,
    /// Whether the inputs are likely to come from memory, where prefetching gains more than it costs.
    prefetches: bool,
    /// The thread that makes streaming stores must be the one that fences them.
    not_send: PhantomData<*mut ()>,
}

impl<'a, T: VectorFloat> Writer<'a, T> {
    /// A writer that leaves `buffer` in the cache, for values that are read again soon.
    #[inline(always)]
    pub fn cached(buffer: &'a mut [T]) -> Self {
        Writer { unwritten: buffer, streams: false, prefetches: true, not_send: PhantomData }
    }

    /// Calls `fill` with a writer of `part`, one task's share of an output of `total` elements.
    #[inline(always)]
    pub fn scope<R>(part: &mut [T], total: usize, fill: impl FnOnce(&mut Writer<T>) -> R) -> R {
        let (caches, bytes) = (Caches::get(), total.saturating_mul(size_of::<T>()));
        let streams = cfg!(target_arch = "x86_64") && caches.outgrow_all(bytes);
        let _fence = streams.then(|| Fence);
        let prefetches = caches.outgrow_own(bytes);
        fill(&mut Writer { unwritten: part, streams, prefetches, not_send: PhantomData })
    }

    /// Takes the next `count` elements, which will be computed from those at the address `input`.
    #[inline(always)]
    pub(crate) fn take(&mut self, count: usize, input: usize) -> (&mut [T], Stores) {
        let taken = self.unwritten.split_off_mut(..count).expect("wrote past the end of the output");
        let address = taken.as_ptr().addr();
        // The CPU holds a load back until a streaming store with the same offset in its page is done. Arrays that were
        // allocated one after the other often lie so that a forward loop would meet this at every step.
        let aliases = (1..=256).contains(&(address.wrapping_sub(input) % 4096));
        // A cache line that gets both kinds of store, or its pieces far apart, is slow. So such lines must be rare.
        let is_seamless = count.is_multiple_of(T::LANES) && address.is_multiple_of(PIECE) && !aliases;
        let streams = self.streams && (is_seamless || size_of_val(taken) >= LONG);
        (taken, Stores { streams, backwards: streams && aliases, prefetches: self.prefetches })
    }
}

/// How a loop goes through its output.
pub(crate) struct Stores {
    pub streams: bool,
    pub backwards: bool,
    pub prefetches: bool,
}

/// How many elements to write on their own, so that the vector stores after them are aligned.
#[inline(always)]
pub(crate) fn unaligned_head<T>(output: &[T], streams: bool) -> usize {
    let alignment = match size_of_val(output) {
        ..LONG => return 0,
        _ if streams => PIECE,
        _ => 32,
    };
    output.as_ptr().addr().wrapping_neg() % alignment / size_of::<T>()
}

/// Copies `block` to `to` without reading `to` into the cache.
///
/// # Safety
/// `to` must be aligned to [`PIECE`] and writable. Nothing may touch it until this thread has dropped a [`Fence`].
#[inline(always)]
pub unsafe fn stream<S: Simd, T: VectorFloat>(simd: S, block: T::Block, to: *mut T::Block) {
    debug_assert!(to.addr().is_multiple_of(PIECE));
    #[cfg(target_arch = "x86_64")]
    for (index, pair) in bytemuck::bytes_of(&block).chunks_exact(2 * PIECE).enumerate() {
        use std::arch::{asm, x86_64::__m128i};
        let [first, second]: [__m128i; 2] = bytemuck::pod_read_unaligned(pair);
        macro_rules! store {
            ($instruction:literal) => {
                asm!(
                    concat!($instruction, " [{0}], {1}"),
                    concat!($instruction, " [{0} + 16], {2}"),
                    in(reg) to.byte_add(2 * PIECE * index), in(xmm_reg) first, in(xmm_reg) second,
                    options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: the token proves the instruction set. Nobody touches `to` until a `Fence` has been dropped.
        // The intrinsic always has the old encoding, for which some Intel CPUs stall among AVX instructions.
        unsafe { if simd.level().as_avx2().is_some() { store!("vmovntdq") } else { store!("movntdq") } }
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller vouches for `to`.
    unsafe {
        let _ = simd;
        to.write(block);
    }
}

/// Orders streaming stores before whatever follows, also when a kernel panics.
#[derive(Debug)]
pub struct Fence;

impl Drop for Fence {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has this instruction.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}
