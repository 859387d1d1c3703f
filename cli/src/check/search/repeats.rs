//! Keeps repeated indices from a CUDA kernel where their order decides the result.
//!
//! Of two writes to one slot, the last wins on the CPU and either on a GPU. Two additions give the same sum in any order, so
//! those are still tried.

use std::collections::HashSet;

use super::Search;
use crate::{
    arguments::result_schemas,
    check::{
        Outcome, Stop,
        compare::{Allowance, Comparison, Reference},
        fill,
        form::Place,
        numbers, pieces,
        recipe::Recipe,
        setup::Setup,
        unless_refused,
    },
    invent,
};

impl Search<'_> {
    /// Refuses a call if an input has repeats, and what the CPU makes of them changes when their axis is reversed.
    pub(super) fn require_fixed_order(&self, recipe: &Recipe, on_cpu: &Reference, input: usize) -> Outcome<()> {
        let op = self.op();
        let [indices] = on_cpu.call.inputs[input].as_slice() else { return Ok(()) };
        if !fill::is_integer(indices.dtype()) || !has_repeats(&numbers::stored(indices)?) {
            return Ok(());
        }
        let sizes = self.subject.form.sizes(&recipe.shapes, &recipe.params);
        let Some(size) = sizes.iter().find(|size| size.places.contains(&Place { input, item: 0, axis: 0 })) else {
            return Ok(());
        };
        let axis_in = |input: usize| size.places.iter().find(|place| place.input == input).map(|place| place.axis);

        // A result that has the axis is reversed with it, and so tells nothing.
        let mut skipped = Vec::new();
        for (at, result) in result_schemas(op).enumerate() {
            let source = op.input_index(result.shape_of.as_deref().unwrap_or(&result.name));
            let has_axis = match (source, invent::pattern(result)?) {
                (Some(source), _) => axis_in(source).is_some(),
                (None, Some(pattern)) if size.is_named => pattern.names().contains(&size.name.as_str()),
                _ => on_cpu.results[at].as_slice().iter().any(|tensor| tensor.shape().contains(&size.value)),
            };
            skipped.extend(has_axis.then_some(at));
        }
        if skipped.len() == on_cpu.results.len() {
            return Ok(());
        }

        let reversed = on_cpu.call.map_inputs(|at, tensor| match axis_in(at) {
            Some(axis) => pieces::reversed(&tensor, axis),
            None => Ok(tensor),
        });
        let Some(results) = unless_refused(reversed.and_then(|call| call.run(Setup::PLAIN)))? else { return Ok(()) };
        let comparison = Comparison { skipped: &skipped, tolerance: on_cpu.tolerance() };
        match on_cpu.difference(&results, comparison, Allowance::Rounding)? {
            Some(_) => {
                Err(Stop::Refused(format!("the order of repeats in `{}` decides the result", op.inputs[input].name)))
            }
            None => Ok(()),
        }
    }
}

fn has_repeats(indices: &[f64]) -> bool {
    let mut seen = HashSet::new();
    indices.iter().any(|&index| index >= 0.0 && !seen.insert(index as u64))
}
