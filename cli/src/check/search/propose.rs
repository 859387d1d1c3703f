//! One proposal for a case: its shapes and params, and then its values.

use anyhow::Result;
use fastrand::Rng;
use opdock_host::manifest::ParamType;

use super::{
    Aim, Case, MOST_ELEMENTS, MOST_GIVEN_ELEMENTS, Search,
    params::{self, Hints},
    shapes::{self, MODEST, Scale, Shapes},
};
use crate::{
    check::{
        fill::{self, Fill, Floats, Integers, Limit, Order},
        recipe::{self, Params, Recipe},
    },
    invent::Start,
};

/// Values are borrowed from one of this many of the latest valid calls.
const RECENT: usize = 8;

impl Search<'_> {
    /// A recipe whose fills are yet to be chosen, and the most elements that it may have in a tensor.
    pub(super) fn propose(&self, case: Case, caution: f64, rng: &mut Rng) -> Result<Option<(Recipe, usize)>> {
        let (mut recipe, most_elements) = match case.aim {
            Aim::Start(at) => (self.completed(&self.subject.starts[at].1, case, caution, rng)?, MOST_GIVEN_ELEMENTS),
            Aim::Scale(scale) => (self.invented(scale, case, rng)?, MOST_ELEMENTS),
            Aim::Widths { first, widths } => match self.varied(case, first, widths, caution, rng)? {
                Some(varied) => varied,
                None => return Ok(None),
            },
        };
        if let (Aim::Scale(_), Some(valid)) = (case.aim, self.recent(rng))
            && rng.f64() < caution / 2.0
        {
            self.borrow_params(&mut recipe.params, &valid.params, || true);
        }
        Ok(Some((self.pinned(recipe)?, most_elements)))
    }

    pub(super) fn invented(&self, scale: &Scale, case: Case, rng: &mut Rng) -> Result<Recipe> {
        Ok(self.with_shapes(shapes::propose(self.op(), scale, rng)?, case, rng))
    }

    pub(super) fn with_shapes(&self, shapes: Shapes, case: Case, rng: &mut Rng) -> Recipe {
        let kernel = &self.op().kernels[case.kernel];
        let hints = Hints { kernel, device: recipe::device_of(kernel), shapes: &shapes, turn: case.turn };
        let params = params::propose(self.op(), &hints, rng).into_iter().collect();
        let plain = |dtype| match fill::is_integer(dtype) {
            true => Fill::Integers(Integers::all(0)),
            false => Fill::Floats(Floats::Signed),
        };
        let fills = kernel.inputs.iter().map(|key| plain(key.dtype)).collect();
        Recipe { kernel: case.kernel, shapes: shapes.inputs, fills, params, seed: rng.u32(..1_000_000) }
    }

    /// A start, with what it leaves out invented. At first, params that it leaves out keep their defaults.
    fn completed(&self, start: &Start, case: Case, caution: f64, rng: &mut Rng) -> Result<Recipe> {
        let mut recipe = self.with_shapes(shapes::complete(self.op(), start, MODEST, caution == 0.0, rng)?, case, rng);
        if caution == 0.0 {
            let optional = self.op().params.iter().filter(|param| !param.is_required() && !is_of_kernel(param.ty));
            for param in optional.filter(|param| !self.subject.form.names().contains(&param.name)) {
                recipe.params.remove(&param.name);
            }
        }
        recipe.params.extend(start.params.iter().cloned());
        Ok(recipe)
    }

    /// The recipe with the user's params, some of which may be sizes.
    pub(super) fn pinned(&self, mut recipe: Recipe) -> Result<Recipe> {
        let form = &self.subject.form;
        recipe.params.extend(self.subject.pinned.clone());
        if form.names().iter().any(|name| self.subject.pinned.contains_key(name)) {
            recipe = form.resized(&recipe, &form.sizes(&recipe.shapes, &recipe.params))?;
            recipe.params.extend(self.subject.pinned.clone());
        }
        Ok(recipe)
    }

    /// Gives each param that `borrows` picks the value that it had in a valid call, unless it follows a size or the kernel.
    pub(super) fn borrow_params(&self, params: &mut Params, valid: &Params, mut borrows: impl FnMut() -> bool) {
        for param in &self.op().params {
            if !is_of_kernel(param.ty) && !self.subject.form.names().contains(&param.name) && borrows() {
                params.remove(&param.name);
                params.extend(valid.get(&param.name).map(|value| (param.name.clone(), value.clone())));
            }
        }
    }

    fn recent(&self, rng: &mut Rng) -> Option<&Recipe> {
        rng.choice(&self.valid[self.valid.len().saturating_sub(RECENT)..])
    }

    /// Floats start as `floats`, and integers as what was accepted before. Each refusal brings something else.
    pub(super) fn choose_fills(&self, recipe: &mut Recipe, aim: Aim, floats: Floats, refusals: usize, rng: &mut Rng) {
        let valid = self.recent(rng);
        let start = rng.choice(0..self.subject.starts.len()).filter(|_| rng.bool());
        for (at, key) in self.op().kernels[recipe.kernel].inputs.iter().enumerate() {
            let given =
                if let Aim::Start(own) = aim { Some(own) } else { start }.and_then(|start| self.given(start, at));
            let known = valid.map(|valid| &valid.fills[at]).filter(|fill| fill.suits(key.dtype));
            recipe.fills[at] = match (given, known) {
                (Some(given), _) => given,
                (_, Some(known)) if refusals % 2 == 1 && rng.usize(..4) > 0 => known.clone(),
                (_, Some(known @ Fill::Integers(_))) if refusals == 0 => known.clone(),
                _ if fill::is_integer(key.dtype) && refusals == 0 => Fill::Integers(Integers::all(0)),
                _ if fill::is_integer(key.dtype) => Fill::Integers(self.guess(recipe, known, rng)),
                _ if matches!(aim, Aim::Start(_)) => Fill::Floats(Floats::Signed.after(refusals)),
                // Once each kind has been refused, the kinds are mixed among the inputs.
                _ => Fill::Floats(floats.after(refusals + if refusals > 10 { rng.usize(..5) } else { 0 })),
            };
        }
    }

    /// The values that a start has for an input.
    fn given(&self, start: usize, input: usize) -> Option<Fill> {
        if start == 0 && self.subject.has_file(input) {
            return Some(Fill::File);
        }
        self.subject.starts[start].1.numbers[input].clone().map(Fill::Declared)
    }

    /// Integers that an op might want. An order that it has taken before is tried again with another size for its end.
    pub(super) fn guess(&self, recipe: &Recipe, known: Option<&Fill>, rng: &mut Rng) -> Integers {
        use Order::{Distinct, Highest, Offsets, Parts, Rising};
        const ORDERS: [Order; 8] = [Highest, Highest, Highest, Offsets, Offsets, Parts, Distinct, Rising];

        let known = known.and_then(Fill::integers).filter(|_| rng.bool());
        let order = known.map_or_else(|| ORDERS[rng.usize(..ORDERS.len())], |known| known.order);
        let from = rng.i32(0..=1);
        match (order, rng.choice(self.subject.form.sizes(&recipe.shapes, &recipe.params))) {
            (Offsets | Parts, Some(size)) => Integers::new(order, from, Limit(vec![size.name], 1)),
            (Distinct | Rising, Some(size)) => Integers::new(order, 0, Limit(vec![size.name], 0)),
            _ => Integers::all(from),
        }
    }
}

/// Whether such a param may pick the kernel.
fn is_of_kernel(ty: ParamType) -> bool {
    matches!(ty, ParamType::DType | ParamType::Device)
}
