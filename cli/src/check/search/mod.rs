//! Finds calls that an op accepts.
//!
//! Patterns tell only part of what is valid: hooks and kernels refuse the rest. So each case of the [`schedule`] is a search.
//! It proposes [`shapes`] and [`params`] of the kinds that ops tend to want, and for a choosy op it has to [`climb`] from one
//! refusal to the next. Later cases [`vary`] the calls that were accepted. Each then learns the range of its [`indices`].

mod climb;
mod indices;
mod params;
mod propose;
mod repeats;
mod schedule;
mod shapes;
mod vary;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use opdock_host::{
    Argument, Device, Layout, TensorSpec, Value,
    manifest::{DeviceKind, KernelArg, OpSchema, ParamType},
};
pub use schedule::{Aim, Case, schedule};

use super::{
    Outcome, Progress, Stop,
    call::{Call, Plan},
    compare::Reference,
    fill::{self, Floats, Limit},
    recipe::Recipe,
    subject::Subject,
};

/// Proposals for one case. One that a hook refuses costs little.
const PROPOSALS: usize = 100;
/// Of those, how many the kernel may refuse.
const REFUSALS: usize = 20;
/// The most elements in an invented tensor.
const MOST_ELEMENTS: usize = 300_000;
/// The most in one that the user or the author asked for.
const MOST_GIVEN_ELEMENTS: usize = 1 << 28;

/// A call that the op accepted.
pub struct Accepted {
    pub recipe: Recipe,
    pub reference: Reference,
    /// For each input that the op holds to a range, each way to name the range's end.
    pub limits: Vec<(usize, Limit)>,
}

/// The search of one op, with what it has learned so far.
pub struct Search<'a> {
    subject: &'a Subject,
    progress: &'a Progress,
    /// Accepted calls with no empty tensor, before their integers were widened.
    valid: Vec<Recipe>,
    /// The values that each size had in such calls.
    accepted_sizes: BTreeMap<String, BTreeSet<usize>>,
    /// For each two sizes, whether the first has divided the second in all such calls.
    divisibility: BTreeMap<(String, String), bool>,
    /// How often each limit was the end of each input's range.
    limit_counts: BTreeMap<(usize, Limit), usize>,
    /// The kernels that have run on tensors with elements, or that a climb has failed to reach.
    settled_kernels: BTreeSet<usize>,
}

impl<'a> Search<'a> {
    pub fn new(subject: &'a Subject, progress: &'a Progress) -> Self {
        Self {
            subject,
            progress,
            valid: Vec::new(),
            accepted_sizes: BTreeMap::new(),
            divisibility: BTreeMap::new(),
            limit_counts: BTreeMap::new(),
            settled_kernels: BTreeSet::new(),
        }
    }

    /// A call for this case, or else the last refusal.
    pub fn find(&mut self, case: Case, rng: &mut Rng) -> Outcome<Accepted> {
        let mut found = match self.first_accepted(case, rng) {
            Err(Stop::Refused(cause)) if matches!(case.aim, Aim::Start(_)) => return Err(Stop::Refused(cause)),
            Err(Stop::Refused(_)) if self.settled_kernels.insert(case.kernel) => self.climb(case, rng),
            found => found,
        }
        .map_err(|stop| match stop {
            Stop::Refused(cause) => Stop::Refused(format!("no valid input was found: {cause}")),
            found => found,
        })?;

        if found.reference.is_solid() {
            self.remember(&found.recipe);
            if matches!(case.aim, Aim::Start(_)) && case.turn == 0 {
                self.simplify(&found.recipe)?;
            }
        }
        self.widen(&mut found, case.aim.is_large(), rng)?;
        if self.twin(found.recipe.kernel).is_some() {
            found.reference = self.attempt(&found.recipe)?;
        }

        // A probe may have been announced since.
        self.progress.recipe(&found.recipe);
        self.progress.arguments(&found.reference.call);
        Ok(found)
    }

    /// Makes exactly this call.
    pub fn attempt(&self, recipe: &Recipe) -> Outcome<Reference> {
        self.plan(recipe, MOST_GIVEN_ELEMENTS)?;
        if self.twin(recipe.kernel).is_some() && !recipe.is_wild() {
            let on_cpu = self.screen(recipe)?;
            (0..recipe.fills.len()).try_for_each(|input| self.require_fixed_order(recipe, &on_cpu, input))?;
        }
        self.run(recipe, self.subject.call(recipe)?)
    }

    fn op(&self) -> &'a OpSchema {
        self.subject.schema()
    }

    fn first_accepted(&self, case: Case, rng: &mut Rng) -> Outcome<Accepted> {
        let floats = if case.aim.is_long_sum() { Floats::Positive } else { Floats::first(case.aim.is_large(), rng) };
        let mut refusals = 0;
        let mut hook_said = None;
        let mut kernel_said = None;
        for proposals in 0..PROPOSALS {
            // It rises from 0 to 1 as the case runs out of tries.
            let caution = (proposals as f64 / PROPOSALS as f64).max(refusals as f64 / REFUSALS as f64);
            let Some((mut recipe, most_elements)) = self.propose(case, caution, rng)? else { break };
            match self.plan(&recipe, most_elements) {
                Err(Stop::Refused(cause)) => {
                    hook_said = Some(cause);
                    continue;
                }
                planned => planned?,
            }
            self.choose_fills(&mut recipe, case.aim, floats, refusals, rng);
            match self.screen(&recipe) {
                Err(Stop::Refused(cause)) => kernel_said = Some(cause),
                reference => return Ok(Accepted { recipe, reference: reference?, limits: Vec::new() }),
            }
            refusals += 1;
            if refusals == REFUSALS {
                break;
            }
        }
        Err(Stop::Refused(kernel_said.or(hook_said).unwrap_or_else(|| "there is no call to vary".into())))
    }

    /// Asks the op's hooks whether they take these types, and makes sure that those lead to the recipe's kernel.
    fn plan(&self, recipe: &Recipe, most_elements: usize) -> Outcome<()> {
        let specs = recipe.specs(self.op());
        require_small(&specs, most_elements)?;
        self.progress.recipe(recipe);
        let plan = Plan::new(&self.subject.source, &recipe.ordered_params(self.op()), &specs)?;
        require_small(&plan.outputs, most_elements.max(MOST_ELEMENTS))?;

        // With an optional input absent, several kernels fit, and the host takes the first.
        let wanted = &self.op().kernels[recipe.kernel];
        let chosen = &self.op().kernels[plan.kernel];
        let mut outputs = chosen.outputs.iter().zip(&wanted.outputs).zip(plan.outputs.iter());
        if chosen.device != wanted.device || outputs.any(|((a, b), specs)| a != b && !specs.as_slice().is_empty()) {
            return Err(Stop::Refused("no params were found that lead to this kernel".into()));
        }
        Ok(())
    }

    /// Asks a kernel whether it takes these values: the recipe's own, or its twin if it has one.
    fn screen(&self, recipe: &Recipe) -> Outcome<Reference> {
        let recipe = self.for_screening(recipe);
        self.run(&recipe, self.subject.call(&recipe)?)
    }

    fn run(&self, recipe: &Recipe, call: Call) -> Outcome<Reference> {
        self.progress.recipe(recipe);
        self.progress.arguments(&call);
        Reference::new(call)
    }

    /// The CPU kernel that speaks for a CUDA kernel with integer inputs, which cannot refuse an index.
    fn twin(&self, kernel: usize) -> Option<usize> {
        let kernels = &self.op().kernels;
        let own = &kernels[kernel];
        if own.device == DeviceKind::Cpu || !own.inputs.iter().any(|key| fill::is_integer(key.dtype)) {
            return None;
        }
        let types = |keys: &[KernelArg]| Vec::from_iter(keys.iter().map(|key| (key.dtype, key.layout())));
        kernels.iter().position(|other| {
            let is_alike = types(&other.inputs) == types(&own.inputs) && types(&other.outputs) == types(&own.outputs);
            other.device == DeviceKind::Cpu && !other.trimmed && is_alike
        })
    }

    fn for_screening(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        if let Some(twin) = self.twin(recipe.kernel) {
            recipe.kernel = twin;
            for param in self.op().params.iter().filter(|param| param.ty == ParamType::Device && !param.list) {
                recipe.params.entry(param.name.clone()).and_modify(|value| *value = Value::from(Device::Cpu));
            }
        }
        recipe
    }

    fn remember(&mut self, recipe: &Recipe) {
        let sizes = self.subject.form.sizes(&recipe.shapes, &recipe.params);
        for size in &sizes {
            self.accepted_sizes.entry(size.name.clone()).or_default().insert(size.value);
            for other in &sizes {
                let divides = self.divisibility.entry((size.name.clone(), other.name.clone())).or_insert(true);
                *divides &= other.value.is_multiple_of(size.value);
            }
        }
        self.settled_kernels.insert(recipe.kernel);
        self.valid.push(recipe.clone());
    }
}

fn require_small(arguments: &[Argument<TensorSpec>], most_elements: usize) -> Outcome<()> {
    for spec in arguments.iter().flat_map(Argument::as_slice) {
        let is_sparse = spec.layout() != Layout::Dense;
        if is_sparse && spec.dims().len() != 2 {
            return Err(Stop::Refused("a sparse tensor has rank 2".into()));
        }
        let sizes = spec.dims().iter().filter_map(|dim| dim.as_size());
        if sizes.fold(1, |product: usize, size| product.saturating_mul(size.max(1))) > most_elements {
            return Err(Stop::Refused(format!("a tensor of {spec} is too large to test")));
        }
    }
    Ok(())
}
