//! A first valid call of an op that refuses nearly all.
//!
//! An op checks one thing after another, so a refusal in new words means that a check was passed. The climb keeps one recipe
//! for each wording, and changes one thing at a time in the latest. It tries the numbers and inputs that a refusal names first.

use anyhow::Result;
use fastrand::Rng;

use super::{
    Accepted, Case, MOST_GIVEN_ELEMENTS, Search,
    shapes::{MODEST, SCALES, Shapes},
};
use crate::check::{
    Outcome, Stop,
    compare::Reference,
    fill::{self, Fill, Floats, Integers},
    recipe::Recipe,
    unless_refused,
};

const STEPS: usize = 3000;
/// The most elements in a tensor, and in the largest tensors of all steps that reach the kernel.
const MOST_ELEMENTS: usize = 1 << 16;
const MOST_WORK: usize = 1 << 23;
/// Sizes that ops tend to ask for.
const FAVOURITES: [usize; 12] = [1, 2, 2, 3, 4, 4, 8, 16, 32, 64, 128, 256];
/// What a size that was accepted is lowered to, if the op allows.
const SIMPLE_SIZES: [usize; 8] = [2, 3, 4, 8, 16, 32, 64, 128];

struct Foothold {
    recipe: Recipe,
    refusal: String,
}

impl Foothold {
    /// The refusal without the sizes that it quotes.
    fn wording(&self) -> impl Iterator<Item = char> {
        self.refusal.chars().filter(|each| each.is_alphabetic())
    }

    fn numbers(&self) -> Vec<usize> {
        let numbers = self.refusal.split(|each: char| !each.is_ascii_digit()).flat_map(str::parse);
        numbers.filter(|number| (1..=MOST_ELEMENTS).contains(number)).collect()
    }

    fn mentions(&self, name: &str) -> bool {
        self.refusal.split(|each: char| !each.is_alphanumeric() && each != '_').any(|word| word == name)
    }
}

impl Search<'_> {
    /// A call with no empty tensor, or else the furthest refusal.
    pub(super) fn climb(&mut self, case: Case, rng: &mut Rng) -> Outcome<Accepted> {
        let mut footholds: Vec<Foothold> = Vec::new();
        let mut work = 0;
        for step in 0..STEPS {
            let foothold = if rng.bool() { footholds.last() } else { rng.choice(&footholds) };
            let recipe = match foothold.filter(|_| rng.usize(..8) > 0) {
                Some(foothold) => self.changed(foothold, case, rng)?,
                None if rng.bool() => self.invented(MODEST, case, rng)?,
                None => self.invented(&SCALES[rng.usize(..SCALES.len() / 2)], case, rng)?,
            };
            let recipe = self.pinned(recipe)?;
            if !(recipe.shapes.iter().all(Vec::is_empty) || (1..=MOST_ELEMENTS).contains(&recipe.largest())) {
                continue;
            }
            let outcome = self.plan(&recipe, MOST_ELEMENTS).and_then(|()| {
                work += recipe.largest();
                self.screen(&recipe)
            });
            match outcome {
                Ok(reference) if reference.is_solid() => {
                    if step >= SIMPLE_SIZES.len() {
                        self.simplify(&recipe)?;
                    }
                    return Ok(Accepted { recipe, reference, limits: Vec::new() });
                }
                Ok(_) => {}
                Err(Stop::Refused(refusal)) => {
                    let new = Foothold { recipe, refusal };
                    match footholds.iter_mut().find(|known| known.wording().eq(new.wording())) {
                        // It wanders on, since one wording may stand for several checks, and rather towards small tensors.
                        Some(known) if new.recipe.largest() <= known.recipe.largest() || rng.bool() => *known = new,
                        Some(_) => {}
                        None => footholds.push(new),
                    }
                }
                Err(found) => return Err(found),
            }
            if work > MOST_WORK {
                break;
            }
        }
        let only_empty = || "it takes only empty tensors".into();
        Err(Stop::Refused(footholds.pop().map_or_else(only_empty, |foothold| foothold.refusal)))
    }

    fn changed(&self, foothold: &Foothold, case: Case, rng: &mut Rng) -> Result<Recipe> {
        let form = &self.subject.form;
        let mut recipe = Recipe { seed: rng.u32(..1_000_000), ..foothold.recipe.clone() };
        let is_tied = rng.bool();
        let mut sizes = form.tied_sizes(&recipe.shapes, &recipe.params, |_, _| is_tied && rng.usize(..4) > 0);
        let inputs = &self.op().inputs;
        let mentioned: Vec<_> = (0..inputs.len()).filter(|&at| foothold.mentions(&inputs[at].name)).collect();
        let input = rng.choice(mentioned).filter(|_| rng.usize(..4) > 0).or_else(|| rng.choice(0..inputs.len()));

        match (rng.usize(..6), input, rng.choice(0..sizes.len())) {
            (0..=2, _, Some(at)) => {
                let other = sizes[rng.usize(..sizes.len())].value;
                let favourite = FAVOURITES[rng.usize(..FAVOURITES.len())];
                sizes[at].value = match rng.usize(..8) {
                    0..=2 => rng.choice(foothold.numbers()).unwrap_or(favourite),
                    3 => other * rng.usize(1..=4),
                    4 => [other + 1, other.saturating_sub(1), other / 2][rng.usize(..3)].max(1),
                    _ => favourite,
                };
                recipe = form.resized(&recipe, &sizes)?;
            }
            (choice, Some(at), _) if choice < 5 || self.op().params.is_empty() => {
                recipe.fills[at] = if fill::is_integer(self.op().kernels[recipe.kernel].inputs[at].dtype) {
                    Fill::Integers(self.guess(&recipe, None, rng))
                } else {
                    Fill::Floats(Floats::Signed.after(rng.usize(..5)))
                };
            }
            _ => {
                let named = sizes.into_iter().filter(|size| size.is_named).map(|size| (size.name, size.value));
                let shapes = Shapes { inputs: recipe.shapes.clone(), named: named.collect(), spare: vec![2, 3] };
                let mut params = self.with_shapes(shapes, Case { turn: rng.usize(..1000), ..case }, rng).params;
                self.borrow_params(&mut params, &recipe.params, || rng.bool());
                for param in self.op().params.iter().filter(|param| !form.names().contains(&param.name)) {
                    let quoted = rng.choice(foothold.numbers()).filter(|_| rng.usize(..4) == 0);
                    let quoted = quoted.and_then(|number| param.accept(number.into()).ok());
                    params.extend(quoted.map(|value| (param.name.clone(), value)));
                }
                recipe.params = params;
            }
        }
        Ok(recipe)
    }

    /// Lowers each size of a valid call as far as the op allows. That tells the sizes that it needs from those that it had.
    pub(super) fn simplify(&mut self, recipe: &Recipe) -> Outcome<()> {
        let form = &self.subject.form;
        let mut simplest = recipe.clone();
        let count = form.sizes(&recipe.shapes, &recipe.params).len();
        // Twice, since a multiple can be lowered only after its factor.
        for at in (0..count).chain(0..count) {
            let mut lowered = Vec::new();
            let mut sizes = form.tied_sizes(&simplest.shapes, &simplest.params, |_, _| true);
            let Some(own) = sizes.get(at).map(|size| size.value) else { continue };
            for value in SIMPLE_SIZES.into_iter().filter(|&value| value < own.max(4)) {
                sizes[at].value = value;
                lowered.extend(self.with_any_fills(self.pinned(form.resized(&simplest, &sizes)?)?)?);
                // Two values are enough to tell what the size is a multiple of.
                if lowered.len() == 2 {
                    break;
                }
            }
            lowered.iter().for_each(|recipe| self.remember(recipe));
            simplest = lowered.into_iter().next().unwrap_or(simplest);
        }
        Ok(())
    }

    /// The recipe if the op takes it, if need be with zeros for given integers, which may index what is no longer there.
    fn with_any_fills(&self, mut recipe: Recipe) -> Outcome<Option<Recipe>> {
        if unless_refused(self.plan(&recipe, MOST_GIVEN_ELEMENTS))?.is_none() {
            return Ok(None);
        }
        let is_valid = |recipe: &Recipe| -> Outcome<bool> {
            Ok(unless_refused(self.screen(recipe))?.as_ref().is_some_and(Reference::is_solid))
        };
        if is_valid(&recipe)? {
            return Ok(Some(recipe));
        }
        let fills = recipe.fills.iter_mut().zip(&self.op().kernels[recipe.kernel].inputs);
        let given = fills.filter(|(fill, key)| fill::is_integer(key.dtype) && !fill.is_invented());
        let changed = given.map(|(fill, _)| *fill = Fill::Integers(Integers::all(0))).count();
        Ok((changed > 0 && is_valid(&recipe)?).then_some(recipe))
    }
}
