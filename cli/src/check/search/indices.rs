//! Learns how far each integer input may go, and then spreads it over that whole range.
//!
//! The end of a range is nearly always a size or a product of sizes, so those are what it tries, by bisection.

use fastrand::Rng;
use opdock_host::DType;

use super::{Accepted, Search};
use crate::check::{
    Outcome,
    compare::Reference,
    fill::{Fill, Integers, Limit, Order, Stray},
    form,
    recipe::{self, Recipe},
    unless_refused,
};

/// Ends of ranges that depend on no size.
const FIXED_LIMITS: [i32; 9] = [1, 2, 3, 4, 8, 16, 32, 64, 256];
/// With more sizes than this, products of three are too many to try.
const MOST_SIZES_FOR_TRIPLES: usize = 7;

/// Each possible end of a range, after its value in one call.
type Candidates = Vec<(i64, Limit)>;

impl Search<'_> {
    pub(super) fn widen(&mut self, found: &mut Accepted, is_large: bool, rng: &mut Rng) -> Outcome<()> {
        let recipe = &found.recipe;
        let has_elements = |at: usize| recipe.shapes[at].iter().any(|shape| recipe::elements(shape) > 0);
        let mut open: Vec<_> =
            (0..recipe.fills.len()).filter(|&at| recipe.fills[at].integers().is_some() && has_elements(at)).collect();
        if open.is_empty() || found.reference.is_idle {
            return Ok(());
        }
        // Padding could take the place of the one index that a large case is there for.
        let padded = rng.choice(open.clone()).filter(|_| !is_large && rng.usize(..4) == 0);
        let candidates = self.candidates(recipe);

        // A table that no length reaches takes anything, so it is asked again once the lengths have grown.
        loop {
            let mut unlimited = Vec::new();
            for &at in &open {
                if !self.widen_to_limit(found, at, &candidates, rng)? {
                    unlimited.push(at);
                }
            }
            if unlimited.len() == open.len() {
                break;
            }
            open = unlimited;
        }
        for at in open {
            self.widen_freely(found, at, &candidates, rng)?;
        }
        if let Some(at) = padded
            && let Some(own) = found.recipe.fills[at].integers()
        {
            self.adopt(found, at, Integers { stray: Some(Stray::Padding), ..own.clone() })?;
        }
        Ok(())
    }

    /// Sometimes the same call with an index far out of range. A kernel may refuse that or not, but must stay within its
    /// tensors.
    pub fn wild_variant(found: &Accepted, rng: &mut Rng) -> Option<Recipe> {
        const WILD: [Stray; 4] = [Stray::PastTheEnd, Stray::Lowest, Stray::Highest, Stray::Wrapped];

        let &(at, _) = rng.choice(&found.limits).filter(|_| rng.usize(..4) == 0)?;
        let mut recipe = found.recipe.clone();
        let Fill::Integers(integers) = &mut recipe.fills[at] else { return None };
        integers.stray = rng.choice(WILD);
        Some(recipe)
    }

    /// Whether the range of an input follows the size with this name.
    pub(super) fn limits_an_index(&self, name: &str) -> bool {
        let mut limits = (0..self.op().inputs.len()).filter_map(|at| self.usual_limit(at));
        limits.any(|Limit(sizes, _)| sizes.iter().any(|size| size == name))
    }

    fn usual_limit(&self, at: usize) -> Option<&Limit> {
        let counts = self.limit_counts.iter().filter(|((input, _), _)| *input == at);
        counts.max_by_key(|(_, count)| **count).map(|((_, limit), _)| limit)
    }

    /// Tells whether the op holds the input to a range.
    fn widen_to_limit(
        &mut self,
        found: &mut Accepted,
        at: usize,
        candidates: &Candidates,
        rng: &mut Rng,
    ) -> Outcome<bool> {
        let Some(mut own) = found.recipe.fills[at].integers().cloned() else { return Ok(true) };
        // What the op happened to take while it did not read this input would hold back the others.
        for lowest in [Integers::all(0), Integers::all(own.from)] {
            if own == lowest {
                break;
            }
            if let Some((recipe, reference)) = self.probe(found, at, lowest.clone())? {
                found.recipe = recipe;
                found.reference = reference;
                own = lowest;
                break;
            }
        }
        let mut limit = self.value_of(&own.below, &found.recipe);
        let can_grow = matches!(own.order, Order::Highest | Order::Distinct);
        if can_grow {
            let Some(highest) = self.bisect(found, at, &own, candidates)? else { return Ok(false) };
            limit = highest;
        }

        let names = Vec::from_iter(candidates.iter().filter(|(value, _)| *value == limit).map(|(_, name)| name));
        for &name in &names {
            *self.limit_counts.entry((at, name.clone())).or_default() += 1;
            found.limits.push((at, name.clone()));
        }
        // Of equal counts, the last is taken, so the simplest is put there.
        let likeliest = names.into_iter().rev().max_by_key(|&name| self.limit_counts[&(at, name.clone())]);
        if can_grow {
            self.spread(found, at, likeliest.unwrap_or(&own.below), rng)?;
        }
        Ok(true)
    }

    /// The highest limit that the op takes, unless it takes all.
    fn bisect(&self, found: &Accepted, at: usize, own: &Integers, candidates: &Candidates) -> Outcome<Option<i64>> {
        let mut accepted = self.value_of(&own.below, &found.recipe);
        let most = range_of(self.op().kernels[found.recipe.kernel].inputs[at].dtype).1;
        let mut untried: Vec<_> = candidates.iter().filter(|(value, _)| *value > accepted && *value <= most).collect();
        untried.dedup_by_key(|(value, _)| *value);
        let mut untried = &untried[..];
        let mut is_limited = false;
        while !untried.is_empty() {
            let middle = if is_limited { untried.len() / 2 } else { untried.len() - 1 };
            let (value, limit) = untried[middle];
            if self.probe(found, at, Integers { below: limit.clone(), ..own.clone() })?.is_some() {
                accepted = *value;
                untried = &untried[middle + 1..];
            } else {
                is_limited = true;
                untried = &untried[..middle];
            }
        }
        Ok(is_limited.then_some(accepted))
    }

    /// Takes the freest order that the op allows below this limit.
    fn spread(&self, found: &mut Accepted, at: usize, limit: &Limit, rng: &mut Rng) -> Outcome<()> {
        use Order::{Any, Distinct, Highest, Rising};

        let first = [Any, Any, Any, Distinct, Rising][rng.usize(..5)];
        for (order, from) in [(first, 0), (Distinct, 0), (Rising, 0), (Any, 1), (Distinct, 1), (Highest, 0)] {
            if self.adopt(found, at, Integers::new(order, from, limit.clone()))? {
                break;
            }
        }
        Ok(())
    }

    /// For integers that the op did not limit. They are data, or indices that it clamps, skips or does not read in this call.
    fn widen_freely(&self, found: &mut Accepted, at: usize, candidates: &Candidates, rng: &mut Rng) -> Outcome<()> {
        if let Some(usual) = self.usual_limit(at) {
            return self.spread(found, at, usual, rng);
        }
        let (lowest, limit) = match self.op().kernels[found.recipe.kernel].inputs[at].dtype {
            dtype if dtype.size() <= 2 => range_of(dtype),
            // They may count steps, so they stay modest.
            dtype => (range_of(dtype).0.max(-128), 128),
        };
        let sizes = Vec::from_iter(candidates.iter().filter(|(_, limit)| limit.0.len() == 1 && limit.1 == 0));
        let whole = Integers::new(Order::Any, lowest as i32, Limit::number(limit as i32));
        let size = rng.choice(sizes).filter(|_| rng.usize(..3) == 0);
        if size.is_some() || !self.adopt(found, at, whole.clone())? {
            self.spread(found, at, size.map_or(&whole.below, |(_, size)| size), rng)?;
        }
        Ok(())
    }

    /// Gives an input these integers, and tells whether the op took them.
    fn adopt(&self, found: &mut Accepted, at: usize, integers: Integers) -> Outcome<bool> {
        let Some((recipe, reference)) = self.probe(found, at, integers)? else { return Ok(false) };
        let has_twin = self.twin(recipe.kernel).is_some();
        if has_twin && unless_refused(self.require_fixed_order(&recipe, &reference, at))?.is_none() {
            return Ok(false);
        }
        found.recipe = recipe;
        found.reference = reference;
        Ok(true)
    }

    fn probe(&self, found: &Accepted, at: usize, integers: Integers) -> Outcome<Option<(Recipe, Reference)>> {
        let mut recipe = found.recipe.clone();
        recipe.fills[at] = Fill::Integers(integers);
        let mut call = found.reference.call.clone();
        call.inputs[at] = self.subject.input(&recipe, at)?;
        let reference = unless_refused(self.run(&self.for_screening(&recipe), call))?;
        Ok(reference.map(|reference| (recipe, reference)))
    }

    fn value_of(&self, limit: &Limit, recipe: &Recipe) -> i64 {
        let sizes = self.subject.form.sizes(&recipe.shapes, &recipe.params);
        limit.value(|name| form::value_of(&sizes, name))
    }

    /// In the order of their values, and the simplest first among equals.
    fn candidates(&self, recipe: &Recipe) -> Candidates {
        let sizes = self.subject.form.sizes(&recipe.shapes, &recipe.params);
        let mut products: Vec<Vec<usize>> = Vec::new();
        for last in 0..sizes.len() {
            let most = if sizes.len() <= MOST_SIZES_FOR_TRIPLES { 3 } else { 2 };
            let shorter = products.iter().filter(|factors| factors.len() < most);
            let longer: Vec<_> = shorter.map(|factors| [factors, &[last][..]].concat()).collect();
            products.extend(longer.into_iter().chain([vec![last]]));
        }
        products.sort_by_key(Vec::len);

        // An integer that counts steps must not make a call look hung.
        let most =
            recipe.shapes.iter().flatten().map(|shape| recipe::elements(shape)).sum::<usize>().clamp(256, 1 << 29);
        let mut limits = Vec::new();
        for factors in products {
            if factors.iter().map(|&at| sizes[at].value).fold(1, usize::saturating_mul) <= most {
                let names: Vec<_> = factors.iter().map(|&at| sizes[at].name.clone()).collect();
                limits.extend([Limit(names.clone(), 0), Limit(names, 1)]);
            }
        }
        // Integer params may be limits too, as a number of classes is.
        let params = recipe.params.values().filter_map(|value| i32::try_from(value.as_int()?).ok());
        limits.extend(params.filter(|&number| number as usize <= most).chain(FIXED_LIMITS).map(Limit::number));
        limits.push(Limit::number(most as i32 + 2));

        let valued = limits.into_iter().map(|limit| (limit.value(|name| form::value_of(&sizes, name)), limit));
        let mut candidates: Candidates = valued.collect();
        candidates.sort_by_key(|(value, _)| *value);
        candidates.dedup();
        candidates
    }
}

/// The lowest value of an integer dtype, and the first that it lacks, as far as an `i32` goes.
fn range_of(dtype: DType) -> (i64, i64) {
    let values = 1 << (8 * dtype.size()).min(31);
    match dtype {
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => (0, values),
        _ => (-values / 2, values / 2),
    }
}
