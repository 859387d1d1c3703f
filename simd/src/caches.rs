//! What the CPU says of its caches.

use std::sync::LazyLock;

/// The bytes in each level of the CPU's data caches, for choosing between strategies.
///
/// Let them choose only between ways that give the same result, or a kernel's results will depend on the machine.
///
/// ```
/// let caches = opdock_simd::Caches::get();
/// assert!(caches.first < caches.own && !caches.outgrow_own(1024));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Caches {
    /// The first level.
    pub first: usize,
    /// The second, which is usually the largest that a core has to itself.
    pub own: usize,
    /// The last, which cores share.
    pub last: usize,
}

impl Caches {
    /// What a CPU that does not tell is taken to have.
    const USUAL: Self = Self { first: 32 << 10, own: 1 << 20, last: 32 << 20 };

    /// This CPU's.
    #[inline]
    pub fn get() -> Self {
        static CACHES: LazyLock<Caches> = LazyLock::new(|| Caches::of(reported()));
        *CACHES
    }

    /// Whether this many bytes are too many for a core's own caches.
    #[inline]
    pub fn outgrow_own(self, bytes: usize) -> bool {
        bytes > self.own
    }

    /// Whether an input and an output of this many bytes each are too large for all caches.
    #[inline]
    pub fn outgrow_all(self, bytes: usize) -> bool {
        bytes >= self.last / 2
    }

    fn of([first, own, last]: [usize; 3]) -> Self {
        if first < 4 << 10 || own <= first { Self::USUAL } else { Self { first, own, last: last.max(own) } }
    }
}

/// Zero stands for a level that is missing, or not told.
///
/// The C library would not do: for AMD's CPUs it adds up last levels that no one core can use.
#[cfg(target_arch = "x86_64")]
fn reported() -> [usize; 3] {
    const NO_MORE: usize = 0;
    const FOR_INSTRUCTIONS: usize = 2;

    #[allow(unused_unsafe, reason = "our lowest Rust needs it")]
    // SAFETY: every x86-64 CPU has this instruction.
    let cpuid = |leaf, index| unsafe { std::arch::x86_64::__cpuid_count(leaf, index) };
    let field = |word: u32, first: u32, bits: u32| (word >> first) as usize & ((1 << bits) - 1);
    let mut sizes = [0; 3];
    // Intel and AMD describe a cache alike, each under a leaf of its own. The first leaf of a range tells where that ends.
    for leaf in [4, 0x8000_001d].into_iter().filter(|leaf| *leaf <= cpuid(leaf & 0x8000_0000, 0).eax) {
        let caches = (0..8).map(|index| cpuid(leaf, index)).take_while(|cache| field(cache.eax, 0, 5) != NO_MORE);
        for cache in caches.filter(|cache| field(cache.eax, 0, 5) != FOR_INSTRUCTIONS) {
            // The bytes in a line, the partitions, the ways and the sets, each less one.
            let factors =
                [field(cache.ebx, 0, 12), field(cache.ebx, 12, 10), field(cache.ebx, 22, 10), cache.ecx as usize];
            if let level @ 1..=3 = field(cache.eax, 5, 3) {
                sizes[level - 1] = factors.iter().fold(1, |size, factor| (factor + 1).saturating_mul(size));
            }
        }
    }
    sizes
}

/// Only the operating system can ask other CPUs.
#[cfg(not(target_arch = "x86_64"))]
fn reported() -> [usize; 3] {
    [0; 3]
}

#[cfg(test)]
mod tests {
    use super::Caches;

    #[test]
    fn a_report_that_makes_no_sense_is_not_believed() {
        assert_eq!(Caches::of([0; 3]), Caches::USUAL);
        assert_eq!(Caches::of([32 << 10, 0, 8 << 20]), Caches::USUAL);
        assert_eq!(Caches::of([48 << 10, 2 << 20, 0]), Caches { first: 48 << 10, own: 2 << 20, last: 2 << 20 });
    }
}
