//! The trials of sparse inputs: other formats, and other orders of their entries.

use fastrand::Rng;
use opdock_host::{Layout, Tensor, manifest::KernelSchema};

use super::Trials;
use crate::check::{Fault, Outcome, numbers, setup::Setup, unless_refused};

impl Trials<'_> {
    /// The kernels for the same device and dtypes, but other formats or index dtypes.
    fn siblings(&self) -> impl Iterator<Item = &KernelSchema> {
        self.call().schema().kernels.iter().filter(|other| {
            let pairs = || other.inputs.iter().zip(&self.kernel.inputs);
            other.device == self.kernel.device
                && !other.trimmed
                && pairs().all(|(theirs, ours)| theirs.dtype == ours.dtype)
                && pairs().any(|(theirs, ours)| theirs.layout() != ours.layout())
        })
    }

    /// The sibling with the most dense inputs, and one other.
    pub(super) fn formats(&self, rng: &mut Rng) -> Outcome<()> {
        let sparse_inputs = |kernel: &KernelSchema| kernel.inputs.iter().filter(|key| key.index.is_some()).count();
        let mut siblings: Vec<_> = self.siblings().filter(|_| sparse_inputs(self.kernel) > 0).collect();
        rng.shuffle(&mut siblings);
        let densest = siblings.iter().min_by_key(|kernel| sparse_inputs(kernel));
        for sibling in densest.into_iter().chain(siblings.last().filter(|last| Some(*last) != densest)) {
            let converted = self.call().map_inputs(|at, tensor| {
                let layout = sibling.inputs[at].layout();
                numbers::tensor(tensor.shape(), tensor.element(), layout, &numbers::spread(&tensor)?)
            });
            let layouts: Vec<_> = sibling.inputs.iter().map(|key| key.layout().to_string()).collect();
            if let Some(call) = unless_refused(converted)? {
                self.if_accepted(Fault::Format, &format!("in the format {}", layouts.join(", ")), &call, Setup::PLAIN)?;
            }
        }
        Ok(())
    }

    /// Sparse entries may come in any order, and several at one position stand for their sum.
    pub(super) fn entry_orders(&self, rng: &mut Rng) -> Outcome<()> {
        let sparse: Vec<_> =
            (0..self.kernel.inputs.len()).filter(|&at| self.kernel.inputs[at].index.is_some()).collect();
        // A dense output that the kernel sizes may well list the entries. An input that is never dense may be a mask,
        // whose values do not count.
        let follows_entries = self.kernel.outputs.iter().any(|key| key.allocates && key.index.is_none());
        let may_be_dense = |&at: &usize| self.siblings().any(|kernel| kernel.inputs[at].index.is_none());
        for (splits, how, is_comparable) in [
            (false, "with sparse entries out of order", !follows_entries),
            (true, "with sparse entries that repeat", !follows_entries && sparse.iter().all(may_be_dense)),
        ] {
            if !sparse.is_empty() {
                let call = self.call().map_inputs(|_, tensor| reordered(tensor, splits, rng))?;
                let is_comparable = self.is_comparable && is_comparable;
                let trials = Self { is_comparable, checks: self.checks.clone(), ..*self };
                trials.if_accepted(Fault::Format, how, &call, Setup::PLAIN)?;
                self.checks.replace(trials.checks());
            }
        }
        Ok(())
    }
}

/// The same matrix with its entries shuffled. With `splits`, some floats `v` become `2v` and `-v`, whose sum is exact.
fn reordered(tensor: Tensor, splits: bool, rng: &mut Rng) -> anyhow::Result<Tensor> {
    if tensor.layout() == Layout::Dense {
        return Ok(tensor);
    }
    let mut entries = numbers::entries(&tensor)?;
    let splittable = if splits && tensor.dtype().is_float() { entries.len() } else { 0 };
    for at in (0..splittable).step_by(2) {
        let (row, column, value) = entries[at];
        entries[at].2 = 2.0 * value;
        entries.push((row, column, -value));
    }
    rng.shuffle(&mut entries);
    numbers::sparse(tensor.shape(), tensor.element(), tensor.layout(), entries)
}
