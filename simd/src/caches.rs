//! What the CPU says of its caches.

use std::fs;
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
/// It asks Linux, since for AMD's CPUs the C library adds up last levels that no one core can use.
fn reported() -> [usize; 3] {
    let cache = |index: usize| {
        let read =
            |name: &str| fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok();
        read("type").filter(|kind| kind.trim() != "Instruction")?;
        let level = read("level")?.trim().parse::<usize>().ok()?;
        Some((level, read("size")?.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10))
    };
    let mut sizes = [0; 3];
    for (level, size) in (0..4).filter_map(cache) {
        sizes[level.clamp(1, 3) - 1] = size;
    }
    sizes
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
