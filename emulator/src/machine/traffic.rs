//! Counts what a launch asks of memory.

const SECTOR: u64 = 32;
const BANKS: u64 = 32;
const BANK_BYTES: u64 = 4;

/// What one launch asked of memory.
///
/// A sector is 32 aligned bytes of global memory. An atomic both reads and writes one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// For each load by a warp, the sectors that its lanes touch. No cache is assumed.
    pub sectors_read: u64,
    /// The same for stores.
    pub sectors_written: u64,
    /// The sectors that were read at all, each counted once, as with a perfect cache.
    pub distinct_sectors_read: u64,
    /// The same for stores.
    pub distinct_sectors_written: u64,
    /// The further passes that accesses to shared memory took, because their lanes wanted different words of one bank.
    pub bank_conflicts: u64,
}

/// The sectors of one buffer that have been touched.
#[derive(Default)]
pub(super) struct Touched(Vec<u64>);

impl Touched {
    pub(super) fn new(bytes: usize) -> Self {
        Self(vec![0; bytes.div_ceil(64 * SECTOR as usize)])
    }

    /// Gives whether it is new.
    #[inline]
    pub(super) fn add(&mut self, offset: usize) -> bool {
        let sector = offset / SECTOR as usize;
        let word = &mut self.0[sector / 64];
        let before = *word;
        *word |= 1 << (sector % 64);
        *word != before
    }

    pub(super) fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }
}

/// The addresses of one warp's instruction so far.
#[derive(Default)]
pub(super) struct Request {
    sectors_read: Vec<u64>,
    sectors_written: Vec<u64>,
    /// Each with the pass that serves its lane. Aligned accesses of one size overlap wholly or not at all, so an
    /// access's first word stands for all of it.
    words: Vec<(u64, u64)>,
}

impl Request {
    #[inline]
    pub(super) fn add_global(&mut self, address: u64, writes: bool) {
        let sectors = if writes { &mut self.sectors_written } else { &mut self.sectors_read };
        if sectors.last() != Some(&(address / SECTOR)) {
            sectors.push(address / SECTOR);
        }
    }

    /// A pass moves 128 bytes, so wide accesses are served half or a quarter of a warp at a time.
    #[inline]
    pub(super) fn add_shared(&mut self, lane: usize, address: u64, bytes: usize) {
        let pass = (lane * bytes) as u64 / (BANKS * BANK_BYTES);
        let word = (pass, address / BANK_BYTES);
        if self.words.last() != Some(&word) {
            self.words.push(word);
        }
    }

    pub(super) fn finish(&mut self, traffic: &mut Traffic) {
        traffic.sectors_read += distinct(&mut self.sectors_read).len() as u64;
        traffic.sectors_written += distinct(&mut self.sectors_written).len() as u64;
        for pass in distinct(&mut self.words).chunk_by(|a, b| a.0 == b.0) {
            let mut words_in_bank = [0u8; BANKS as usize];
            for (_, word) in pass {
                words_in_bank[(word % BANKS) as usize] += 1;
            }
            traffic.bank_conflicts += u64::from(words_in_bank.into_iter().fold(1, u8::max) - 1);
        }
        self.clear();
    }

    pub(super) fn clear(&mut self) {
        self.sectors_read.clear();
        self.sectors_written.clear();
        self.words.clear();
    }
}

fn distinct<T: Ord>(items: &mut Vec<T>) -> &[T] {
    if !items.is_sorted_by(|a, b| a < b) {
        items.sort_unstable();
        items.dedup();
    }
    items
}
