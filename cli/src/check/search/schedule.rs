//! The numbered cases of an op: what each is to cover, from small to large, and the CPU's before CUDA's.

use opdock_host::{
    DType,
    manifest::{DeviceKind, KernelArg},
};

use super::shapes::{SCALES, Scale};
use crate::check::{fill, subject::Subject};

/// On and beside the widths of vectors and tiles. Each size of the op takes each of them in turn.
const WIDTHS: [usize; 23] =
    [0, 1, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257];
/// For faults that take several tiles along several axes.
const TOGETHER: [&[usize]; 6] = [&[], &[9, 11], &[], &[17, 19], &[33, 35], &[9, 17, 19]];
const LARGE_TOGETHER: [&[usize]; 3] = [&[33, 35, 37], &[67, 70, 75], &[130, 261]];
const LARGE_WIDTHS: [usize; 2] = [520, 4099];
/// An index into an axis this long does not fit in 16 bits.
pub const LONG_AXIS: usize = 66_001;
/// A sum of this many numbers below 1 stops growing in bf16, at 256.
const LONG_SUM: usize = 4103;
/// The same in f16, at 2,048.
const LONGER_SUM: usize = 16_411;
/// A scale with this many elements gets only one case.
const HUGE: usize = 70_000;
/// A call on a CUDA device takes longer, and far longer on the emulator. So it gets one of this many varied cases.
const CUDA_SHARE: usize = 4;

/// What one case is to cover.
#[derive(Clone, Copy)]
pub struct Case {
    /// Counted from 1.
    pub number: usize,
    pub kernel: usize,
    pub aim: Aim,
    /// Rises from case to case, to take choices in turn.
    pub turn: usize,
}

#[derive(Clone, Copy)]
pub enum Aim {
    /// One of the subject's starts, by its position.
    Start(usize),
    /// A call that is invented from the schema.
    Scale(&'static Scale),
    /// A valid call, varied. The size at position `first` gets the first of these widths, and some others the rest.
    Widths { first: usize, widths: &'static [usize] },
}

impl Aim {
    fn longest(self) -> usize {
        match self {
            Self::Start(_) => 0,
            Self::Scale(scale) => scale.notable.iter().copied().max().unwrap_or(0),
            Self::Widths { widths, .. } => widths.iter().copied().max().unwrap_or(0),
        }
    }

    pub fn is_long_sum(self) -> bool {
        matches!(self, Self::Widths { widths: [LONG_SUM | LONGER_SUM], .. })
    }

    /// Whether it is large enough to be slow, or to be shared among threads.
    pub fn is_large(self) -> bool {
        match self {
            Self::Start(_) => false,
            Self::Scale(scale) => scale.is_large,
            Self::Widths { widths, .. } => LARGE_TOGETHER.contains(&widths) || self.longest() >= LARGE_WIDTHS[0],
        }
    }
}

pub fn schedule(subject: &Subject) -> Vec<Case> {
    let mut cases = Vec::new();
    for device in [DeviceKind::Cpu, DeviceKind::Cuda] {
        let all = subject.schema().kernels.iter().enumerate();
        let kernels: Vec<_> = all.filter(|(_, own)| own.device == device && !own.trimmed).map(|(at, _)| at).collect();
        if !kernels.is_empty() {
            cases.extend(on_kernels(subject, &kernels, device == DeviceKind::Cpu));
        }
    }
    cases.iter_mut().zip(1..).for_each(|(case, number)| case.number = number);
    cases
}

fn on_kernels(subject: &Subject, kernels: &[usize], is_cpu: bool) -> Vec<Case> {
    let op = subject.schema();
    let mut cases = Vec::new();
    let mut add = |aim, turn| cases.push(Case { number: 0, kernel: kernels[cases.len() % kernels.len()], aim, turn });
    for start in 0..subject.starts.len() {
        (0..kernels.len()).for_each(|turn| add(Aim::Start(start), turn));
    }

    // Each kernel and each choice at each small scale. The large scales are shared out among them.
    let choices = op.params.iter().map(|param| param.choices.len()).find(|&choices| choices > 0).unwrap_or(0);
    let all = kernels.len().max(choices);
    for (round, scale) in SCALES.iter().enumerate() {
        let count = match (scale.is_large, is_cpu) {
            (false, true) => all.max(4),
            (false, false) => all.div_ceil(2).max(2),
            (true, true) if scale.notable.iter().product::<usize>() < HUGE => all.div_ceil(8).max(2),
            (true, _) => 1,
        };
        (0..count).for_each(|at| add(Aim::Scale(scale), round + at));
    }

    let sizes = size_count(subject);
    let may_index = |key: &KernelArg| fill::is_integer(key.dtype) && key.dtype.size() >= 4;
    let has_indices = op.inputs.len() > 1 && op.kernels[kernels[0]].inputs.iter().any(may_index);
    let long_axis: &'static [usize] = if has_indices { &[LONG_AXIS] } else { &[] };
    let mut varied: Vec<(usize, &'static [usize])> = Vec::new();
    for widths in TOGETHER.into_iter().chain(WIDTHS.chunks(1)).chain(LARGE_WIDTHS.chunks(1)).chain(long_axis.chunks(1))
    {
        varied.extend((0..sizes).map(|first| (first, widths)));
    }
    varied.extend(LARGE_TOGETHER.into_iter().enumerate().filter(|(_, widths)| widths.len() <= sizes));

    // The rows of `varied` are turned against each other, so that no size always meets the same kernel, or none.
    let share = if is_cpu { 1 } else { CUDA_SHARE };
    for (at, (first, widths)) in varied.into_iter().enumerate() {
        let turn = first + at / sizes;
        if turn.is_multiple_of(share) {
            let kernel = kernels[(turn / share) % kernels.len()];
            cases.push(Case { number: 0, kernel, aim: Aim::Widths { first, widths }, turn: at });
        }
    }
    let has_input = |dtype| kernels.iter().find(|&&at| op.kernels[at].inputs.iter().any(|key| key.dtype == dtype));
    let along_each_size = |kernel: usize, widths: &'static [usize]| {
        (0..sizes).map(move |first| Case { number: 0, kernel, aim: Aim::Widths { first, widths }, turn: first })
    };
    if let Some(&kernel) = has_input(DType::BF16).or_else(|| has_input(DType::F16)) {
        cases.extend(along_each_size(kernel, &[LONG_SUM]));
    }
    // No large case is over four times as long as the one before, so a quadratic op shows itself slow before it looks hung.
    cases.sort_by_key(|case| if case.aim.is_large() { case.aim.longest() } else { 0 });
    // These come last, since one that is slow would keep the long axes from their turn.
    if let Some(&kernel) = has_input(DType::F16) {
        cases.extend(along_each_size(kernel, &[LONGER_SUM]));
    }
    cases
}

/// About how many sizes a call has.
fn size_count(subject: &Subject) -> usize {
    let inputs = &subject.schema().inputs;
    let is_open = |pattern: Option<&str>| pattern.is_none_or(|text| text.contains("...") || text.contains('?'));
    let has_unnamed = inputs.iter().any(|input| input.shape_of.is_none() && is_open(input.shape.as_deref()));
    (subject.form.names().len() + if has_unnamed { 2 } else { 0 }).clamp(2, 10)
}
