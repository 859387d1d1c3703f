//! A warp's registers, and which of their bits hold nothing defined.
//!
//! Compilers and libraries such as CUB load shared memory that may be unwritten, and then discard the value. So such a
//! load only marks its result, the mark follows the value bit by bit, and it is a fault once it has an effect.

use super::buffer::ByteSet;
use crate::program::{Compute, Predicate};
use crate::registers::{Lanes, Register, Row, WARP, each, those};

/// Where an undefined value came from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Read {
        instruction: usize,
        address: u64,
    },
    /// From a lane that took no part.
    Shuffle {
        instruction: usize,
    },
    /// Into or out of a function, in a register.
    Passed {
        instruction: usize,
    },
    Unset(Register),
}

/// The bits of one value that are undefined. There is at least one.
#[derive(Clone, Copy)]
pub(super) struct Undefined {
    pub bits: u64,
    pub origin: Origin,
}

impl Undefined {
    /// For a value of which these bytes are written.
    pub(super) fn bits_beside(written: ByteSet) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|at| if written >> at & 1 == 1 { 0 } else { u8::MAX }))
    }

    /// Memory has one mark for each byte. One with some defined bits, as in a bit field, counts as written.
    pub(super) fn written_bytes(self) -> ByteSet {
        (0..).zip(self.bits.to_le_bytes()).fold(0, |set, (at, bits)| set | ByteSet::from(bits != u8::MAX) << at)
    }
}

/// What is known of a row's undefined lanes.
#[derive(Clone)]
struct Marks {
    /// That of the last lane to be marked.
    origin: Origin,
    /// The lanes that have defined bits too. `bits` has their others.
    partial: Lanes,
    bits: Option<Box<Row>>,
}

pub(super) struct Values {
    pub rows: Vec<Row>,
    /// The lanes that have any undefined bit. Most instructions look no further.
    undefined: Vec<Lanes>,
    marks: Vec<Marks>,
}

impl Values {
    pub(super) fn new(rows: usize) -> Self {
        let marks = Marks { origin: Origin::Unset(Register::ZERO), partial: 0, bits: None };
        Self { rows: vec![[0; WARP]; rows], undefined: vec![0; rows], marks: vec![marks; rows] }
    }

    /// For the start of a function.
    pub(super) fn unset(&mut self, registers: &[Register], lanes: Lanes) {
        for &register in registers {
            self.spoil(register, lanes, Origin::Unset(register));
        }
    }

    #[inline]
    pub(super) fn get(&self, register: Register, lane: usize) -> u64 {
        self.rows[register.row()][lane]
    }

    #[inline]
    pub(super) fn set(&mut self, register: Register, lane: usize, value: u64) {
        self.rows[register.row()][lane] = value;
        self.undefined[register.row()] &= !(1 << lane);
    }

    pub(super) fn set_all(&mut self, register: Register, lanes: Lanes, value: u64) {
        for (lane, slot) in self.rows[register.row()].iter_mut().enumerate() {
            *slot = if lanes >> lane & 1 == 1 { value } else { *slot };
        }
        self.undefined[register.row()] &= !lanes;
    }

    /// Those of `bits` that are undefined in a lane's value, if any are.
    #[inline]
    pub(super) fn undefined(&self, register: Register, lane: usize, bits: u64) -> Option<Undefined> {
        if self.undefined[register.row()] >> lane & 1 == 0 {
            return None;
        }
        let marks = &self.marks[register.row()];
        let partial = marks.bits.as_ref().filter(|_| marks.partial >> lane & 1 == 1);
        let bits = bits & partial.map_or(u64::MAX, |row| row[lane]);
        (bits != 0).then_some(Undefined { bits, origin: marks.origin })
    }

    /// Those of `lanes` in which any of `bits` is undefined.
    #[inline]
    pub(super) fn undefined_lanes(&self, register: Register, lanes: Lanes, bits: u64) -> Lanes {
        those(self.undefined[register.row()] & lanes, |lane| self.undefined(register, lane, bits).is_some())
    }

    /// Makes whole values undefined.
    pub(super) fn spoil(&mut self, register: Register, lanes: Lanes, origin: Origin) {
        self.undefined[register.row()] |= lanes;
        let marks = &mut self.marks[register.row()];
        marks.origin = origin;
        marks.partial &= !lanes;
    }

    /// For a value that has just been set.
    #[cold]
    pub(super) fn spoil_bits(&mut self, register: Register, lane: usize, Undefined { bits, origin }: Undefined) {
        self.spoil(register, 1 << lane, origin);
        if bits != u64::MAX {
            let marks = &mut self.marks[register.row()];
            marks.partial |= 1 << lane;
            marks.bits.get_or_insert_with(|| Box::new([0; WARP]))[lane] = bits;
        }
    }

    /// The lanes in which a predicate holds.
    #[inline]
    pub(super) fn holding(&self, predicate: Predicate) -> Lanes {
        let row = &self.rows[predicate.register.row()];
        let set = (0..WARP).fold(0, |set, lane| set | (row[lane] as Lanes & 1) << lane);
        if predicate.negated { !set } else { set }
    }

    #[inline]
    pub(super) fn compute(&mut self, step: &Compute, lanes: Lanes) {
        let doubtful = lanes & step.sources.iter().fold(0, |any, source| any | self.undefined[source.row()]);
        let spoilt = if doubtful == 0 { None } else { self.spoilt_by(step, doubtful) };
        step.function.apply(&mut self.rows, step.destination, &step.sources, lanes);
        self.undefined[step.destination.row()] &= !lanes;
        if let Some((bits, origin)) = spoilt {
            for lane in each(doubtful).filter(|&lane| bits[lane] != 0) {
                self.spoil_bits(step.destination, lane, Undefined { bits: bits[lane], origin });
            }
        }
    }

    /// The undefined bits of each lane's result, if there are any, and the origin of some.
    #[cold]
    fn spoilt_by(&self, step: &Compute, lanes: Lanes) -> Option<(Box<Row>, Origin)> {
        let mut spoilt = Box::new([0; WARP]);
        let mut origin = None;
        for lane in each(lanes) {
            let values = step.sources.map(|source| self.get(source, lane));
            let bits_of =
                |at: usize| self.undefined(step.sources[at], lane, step.read_bits[at]).map_or(0, |it| it.bits);
            spoilt[lane] = step.undefined_bits(values, std::array::from_fn(bits_of));
            if spoilt[lane] != 0 && origin.is_none() {
                // Not a source that the step discards.
                let up_to = |last: usize| std::array::from_fn(|at| if at <= last { bits_of(at) } else { 0 });
                let cause = (0..4).find(|&last| step.undefined_bits(values, up_to(last)) != 0)?;
                origin = Some(self.marks[step.sources[cause].row()].origin);
            }
        }
        Some((spoilt, origin?))
    }
}
