//! The trial of an op that says that it broadcasts, which `vmap` and sharding rely on.

use anyhow::Result;
use fastrand::Rng;
use opdock_host::{Layout, Tensor};

use super::Trials;
use crate::check::{
    Fault, Outcome,
    compare::{Comparison, Reference},
    numbers::flatten,
    pieces,
    setup::Setup,
    unless_refused,
};

impl Trials<'_> {
    /// An input whose slices along an axis are all alike must give the same as one slice of it.
    pub(super) fn broadcast(&self, rng: &mut Rng) -> Outcome<()> {
        let call = self.call();
        let is_dense = flatten(&call.inputs).all(|tensor| tensor.layout() == Layout::Dense);
        if call.schema().broadcasts.is_none() || !(is_dense && self.is_small() && self.reference.is_solid()) {
            return Ok(());
        }
        // Another input must keep the axis.
        let axes = pieces::broadcast_axes(call)?;
        let shared = axes.iter().filter(|axis| axis.inputs.iter().flatten().count() > 1);
        let places =
            shared.flat_map(|axis| axis.inputs.iter().enumerate().filter_map(|(input, at)| Some((input, (*at)?))));
        let Some((input, axis)) = rng.choice(Vec::from_iter(places)) else { return Ok(()) };
        let with = |change: &dyn Fn(&Tensor) -> Result<Tensor>| {
            call.map_inputs(|at, tensor| if at == input { change(&tensor) } else { Ok(tensor) })
        };

        let name = &call.schema().inputs[input].name;
        let how = format!("with `{name}` alike along axis {axis}");
        self.progress.step(&how);
        let whole = Reference::new(with(&|tensor| pieces::repeated(tensor, axis, tensor.shape()[axis]))?);
        let Some(reference) = unless_refused(whole.map_err(|stop| stop.during(&how)))? else { return Ok(()) };

        let drops_axis = axis == 0 && rng.bool();
        let sliced = with(&|tensor| {
            let slice = pieces::repeated(tensor, axis, 1)?;
            if drops_axis { without_first_axis(&slice) } else { Ok(slice) }
        })?;
        let how = format!("with `{name}` broadcast along axis {axis}");
        self.progress.step(&how);
        // Its hook may want an input whole, as a backward op's does a gradient.
        let Some(results) = unless_refused(sliced.run(Setup::PLAIN).map_err(|stop| stop.during(&how)))? else {
            return Ok(());
        };

        // An output with that input's shape is now a sum, which the trial in two pieces tests.
        let outputs = &call.schema().outputs;
        let skipped = Vec::from_iter((0..outputs.len()).filter(|&at| outputs[at].shape_of.as_ref() == Some(name)));
        let trials = Trials { reference: &reference, checks: self.checks.clone(), ..*self };
        trials.judge(Fault::Broadcast, &how, &results, Comparison { skipped: &skipped, ..self.whole() })?;
        self.checks.replace(trials.checks());
        Ok(())
    }
}

fn without_first_axis(slice: &Tensor) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(&slice.shape()[1..], slice.element())?;
    tensor.bytes_mut()?.copy_from_slice(slice.bytes()?);
    Ok(tensor)
}
