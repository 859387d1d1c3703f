//! New sizes for a valid call: one or two as wide as the case asks, and the others small, unlike each other, or multiples.

use anyhow::Result;
use fastrand::Rng;

use super::{Case, MOST_ELEMENTS, Search, schedule::LONG_AXIS, shapes::Shapes};
use crate::check::{form::Size, recipe::Recipe};

/// The small sizes together multiply a tensor's wide ones by about this much, in a small case and in a large one.
const ROOM: usize = 24;
const LARGE_ROOM: usize = 2;
/// A tensor may have this many elements in any case.
const LEAST_ELEMENTS: usize = 2048;
const LARGEST_SMALL_SIZE: usize = 9;
const LARGEST_SECOND_SIZE: usize = 257;

impl Search<'_> {
    /// A recipe and the most elements that it may have in a tensor, unless there is nothing to vary.
    ///
    /// The higher `caution` is, the more of it stays as it was accepted.
    pub(super) fn varied(
        &self,
        case: Case,
        first: usize,
        widths: &[usize],
        caution: f64,
        rng: &mut Rng,
    ) -> Result<Option<(Recipe, usize)>> {
        let Some(base) = self.base(case.kernel, rng) else { return Ok(None) };
        let form = &self.subject.form;
        // Equal axes are tied by a hook more often than by chance, but hardly two of one tensor.
        let mut sizes = form.tied_sizes(&base.shapes, &base.params, |size, place| {
            let is_apart = size.places.iter().all(|own| (own.input, own.item) != (place.input, place.item));
            let is_aligned = size.places.iter().any(|own| own.axis == place.axis);
            is_apart && rng.usize(..8) < if is_aligned { 7 } else { 4 }
        });

        let mut order: Vec<_> = (0..sizes.len()).collect();
        rng.shuffle(&mut order);
        let first = first % sizes.len().max(1);
        if widths == [LONG_AXIS] && !sizes.get(first).is_some_and(|size| self.limits_an_index(&size.name)) {
            return Ok(None);
        }
        let wide: Vec<_> = [first].into_iter().chain(order.iter().copied().filter(|&at| at != first)).collect();
        let area: usize = widths.iter().take(sizes.len()).map(|&width| width.max(1)).product();
        let room = (area * if case.aim.is_large() { LARGE_ROOM } else { ROOM }).max(LEAST_ELEMENTS);
        let rank = base.shapes.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let small_axes = rank.saturating_sub(widths.len()).max(1);
        let largest = (((room / area) as f64).powf(1.0 / small_axes as f64) as usize).clamp(2, LARGEST_SMALL_SIZE);

        rng.shuffle(&mut order);
        let mut chosen = Vec::new();
        for at in order {
            let width = wide.iter().zip(widths).find(|(own, _)| **own == at).map(|(_, &width)| width);
            sizes[at].value = match width {
                Some(width) => self.wide_size(&sizes[at], width, &chosen, caution, rng),
                None => self.small_size(&sizes[at], largest, &chosen, caution, rng),
            };
            chosen.push(sizes[at].value);
        }
        // The first proposal ignores them, since they may have held by chance.
        if caution > 0.0 && rng.usize(..4) > 0 {
            self.restore_multiples(&mut sizes, first, rng);
        }

        let resized = form.resized(base, &sizes)?;
        let named = form.sizes(&resized.shapes, &resized.params).into_iter().filter(|size| size.is_named);
        let named = named.map(|size| (size.name, size.value)).collect();
        let mut recipe = self.with_shapes(Shapes { inputs: resized.shapes, named, spare: widths.into() }, case, rng);
        self.borrow_params(&mut recipe.params, &base.params, || rng.f64() < 0.25 + caution / 2.0);

        // An op that takes only large tensors gets more room.
        let smallest = self.valid.iter().map(Recipe::largest).min().unwrap_or(0).max(1);
        Ok(Some((recipe, (2 * room).max(smallest.saturating_mul(area.max(ROOM))).min(MOST_ELEMENTS))))
    }

    /// Mostly a call of the same kernel, and one whose sizes are not 1, since those tell how its axes are tied.
    fn base(&self, kernel: usize, rng: &mut Rng) -> Option<&Recipe> {
        let merit = |recipe: &&Recipe| {
            let sizes = || recipe.shapes.iter().flatten().flatten();
            (recipe.kernel == kernel, sizes().filter(|&&size| size > 1).count().min(3))
        };
        (0..4).filter_map(|_| rng.choice(&self.valid)).max_by_key(merit)
    }

    /// `width`, or the next multiple of something that the op may want it to be a multiple of.
    fn wide_size(&self, size: &Size, width: usize, chosen: &[usize], caution: f64, rng: &mut Rng) -> usize {
        let unit = match rng.usize(..4) {
            _ if rng.f64() > 4.0 * caution => 1,
            0 | 1 => self.unit(size),
            2 => rng.choice(chosen).copied().unwrap_or(1),
            _ => 2 << rng.usize(..6),
        };
        width.next_multiple_of(unit.max(1))
    }

    fn small_size(&self, size: &Size, largest: usize, chosen: &[usize], caution: f64, rng: &mut Rng) -> usize {
        if rng.f64() < caution {
            let accepted = self.accepted_sizes.get(&size.name).into_iter().flatten();
            return rng.choice(Vec::from_iter(accepted.take(3))).copied().unwrap_or(size.value);
        }
        // A free axis of 1 may be one that is broadcast.
        if size.value == 1 && !size.is_named && rng.bool() {
            return 1;
        }
        let unused: Vec<_> = (2..=largest).filter(|value| !chosen.contains(value)).collect();
        let value = match rng.choice(chosen) {
            // A second wide size makes much work, so it is only for an op that has refused others.
            Some(&other @ 1..=LARGEST_SECOND_SIZE) if other > LARGEST_SMALL_SIZE && rng.f64() < caution / 2.0 => {
                other * rng.usize(1..=2)
            }
            Some(&other @ 1..=LARGEST_SMALL_SIZE) if rng.usize(..3) == 0 => other * rng.usize(2..=3),
            _ => rng.choice(unused).unwrap_or_else(|| rng.usize(1..=largest)),
        };
        if rng.usize(..5) > 0 { value.next_multiple_of(self.unit(size)) } else { value }
    }

    /// Where one size has always been a multiple of another, as query heads are of key heads, makes it one again.
    ///
    /// The size at `kept` stays as it is.
    fn restore_multiples(&self, sizes: &mut [Size], kept: usize, rng: &mut Rng) {
        let pairs = (0..sizes.len()).flat_map(|multiple| (0..sizes.len()).map(move |factor| (multiple, factor)));
        for (multiple, factor) in Vec::from_iter(pairs) {
            let whole = sizes[multiple].value;
            let part = sizes[factor].value;
            if part == 0 || whole.is_multiple_of(part) || !self.always_divides(&sizes[factor], &sizes[multiple]) {
                continue;
            }
            let are_equal = self.always_divides(&sizes[multiple], &sizes[factor]);
            if multiple == kept {
                let divisors = Vec::from_iter((1..=LARGEST_SMALL_SIZE).filter(|&each| whole.is_multiple_of(each)));
                sizes[factor].value = rng.choice(divisors).filter(|_| !are_equal).unwrap_or(whole);
            } else {
                sizes[multiple].value = if are_equal { part } else { whole.next_multiple_of(part) * rng.usize(1..=2) };
            }
        }
    }

    fn always_divides(&self, factor: &Size, multiple: &Size) -> bool {
        self.divisibility.get(&(factor.name.clone(), multiple.name.clone())) == Some(&true)
    }

    /// The greatest number that divides each value that this size has had.
    fn unit(&self, size: &Size) -> usize {
        fn common_divisor(a: usize, b: usize) -> usize {
            if b == 0 { a } else { common_divisor(b, a % b) }
        }
        self.accepted_sizes.get(&size.name).into_iter().flatten().copied().fold(0, common_divisor).max(1)
    }
}
