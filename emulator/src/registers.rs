//! A warp's registers. Each is a row with one value for each lane, so one instruction is one loop.

pub(crate) const WARP: usize = 32;

/// A value's bits above its type's are unspecified: whoever reads it cuts or extends it.
pub(crate) type Row = [u64; WARP];

/// A set of a warp's lanes, one bit for each.
pub(crate) type Lanes = u32;

pub(crate) const ALL_LANES: Lanes = Lanes::MAX;

#[inline]
pub(crate) fn each(mut lanes: Lanes) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (lanes != 0).then(|| first(lanes))?;
        lanes &= lanes - 1;
        Some(lane)
    })
}

#[inline]
pub(crate) fn first(lanes: Lanes) -> usize {
    lanes.trailing_zeros() as usize % WARP
}

/// Those of `lanes` for which `holds` is true.
#[inline]
pub(crate) fn those(lanes: Lanes, holds: impl Fn(usize) -> bool) -> Lanes {
    each(lanes).fold(0, |found, lane| found | Lanes::from(holds(lane)) << lane)
}

/// The number of a row. Constants and special registers have rows too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Register(pub u32);

impl Register {
    /// The first of the rows that every kernel has.
    pub(crate) const ZERO: Self = Self(0);
    /// Where `_` goes.
    pub(crate) const SINK: Self = Self(1);
    pub(crate) const CARRY: Self = Self(2);
    /// Holds a result while an instruction computes another from the same sources.
    pub(crate) const SCRATCH: Self = Self(3);
    /// The part of a local variable's address that depends on the depth of the call.
    pub(crate) const FRAME: Self = Self(4);
    pub(crate) const RESERVED: u32 = 5;

    #[inline]
    pub(crate) fn row(self) -> usize {
        self.0 as usize
    }
}

/// What one lane computes from up to four sources.
pub(crate) trait LaneFunction: Send + Sync {
    fn apply(&self, rows: &mut [Row], destination: Register, sources: &[Register; 4], lanes: Lanes);

    fn of_lane(&self, sources: [u64; 4]) -> u64;
}

impl<F: Fn([u64; 4]) -> u64 + Send + Sync> LaneFunction for F {
    fn apply(&self, rows: &mut [Row], destination: Register, sources: &[Register; 4], lanes: Lanes) {
        let [a, b, c, d] = [sources[0].row(), sources[1].row(), sources[2].row(), sources[3].row()];
        if lanes == ALL_LANES {
            let [a, b, c, d] = [&rows[a], &rows[b], &rows[c], &rows[d]];
            let mut results = [0; WARP];
            for (lane, result) in results.iter_mut().enumerate() {
                *result = self([a[lane], b[lane], c[lane], d[lane]]);
            }
            rows[destination.row()] = results;
        } else {
            for lane in each(lanes) {
                rows[destination.row()][lane] = self([rows[a][lane], rows[b][lane], rows[c][lane], rows[d][lane]]);
            }
        }
    }

    fn of_lane(&self, sources: [u64; 4]) -> u64 {
        self(sources)
    }
}
