//! The smaller calls to try in the place of one that failed.

use anyhow::Result;
use opdock_host::manifest::ParamType;

use super::{
    fill::{Fill, Floats},
    form::Size,
    recipe::{self, Recipe},
    subject::Subject,
};

/// The boldest steps come first. Each is simpler than `recipe`, so taking one after another ends.
pub fn smaller(subject: &Subject, recipe: &Recipe) -> Result<Vec<Recipe>> {
    let form = &subject.form;
    let mut candidates = with_fewer_arguments(subject, recipe);
    // What the op's hooks tie together is not known, so three guesses are tried.
    let groupings = [
        form.tied_sizes(&recipe.shapes, &recipe.params, |_, _| true),
        form.tied_sizes(&recipe.shapes, &recipe.params, |size, place| {
            size.places.iter().any(|own| own.axis == place.axis)
        }),
        form.sizes(&recipe.shapes, &recipe.params),
    ];
    for sizes in &groupings {
        // A tensor keeps one axis, since one with none is a case of its own.
        let has_other_axes = |size: &&Size| size.places.iter().all(|at| recipe.shapes[at.input][at.item].len() > 1);
        let spare = sizes.iter().filter(|size| !size.is_named).filter(has_other_axes);
        candidates.extend(spare.map(|size| without_axis(recipe, size)));
    }
    for sizes in &groupings {
        for lowered in lowered(sizes) {
            candidates.push(form.resized(recipe, &lowered)?);
        }
    }
    candidates.extend(with_plainer_values(recipe));

    let mut distinct = Vec::new();
    for candidate in candidates {
        let keeps_pins = subject.pinned.keys().all(|name| candidate.params.get(name) == recipe.params.get(name));
        if keeps_pins && weight(&candidate) < weight(recipe) && !distinct.contains(&candidate) {
            distinct.push(candidate);
        }
    }
    Ok(distinct)
}

fn weight(recipe: &Recipe) -> impl Ord {
    let shapes = || recipe.shapes.iter().flatten();
    let elements = shapes().map(|shape| recipe::elements(shape)).fold(0, usize::saturating_add);
    let sizes: usize = shapes().map(|shape| 1 + shape.len() + shape.iter().sum::<usize>()).sum();
    let oddities = recipe.fills.iter().filter(|fill| plainer(fill).is_some()).count();
    (elements, sizes, recipe.params.len(), oddities)
}

fn with_fewer_arguments(subject: &Subject, recipe: &Recipe) -> Vec<Recipe> {
    let op = subject.schema();
    let mut candidates = Vec::new();
    for (at, input) in op.inputs.iter().enumerate() {
        if input.optional || recipe.shapes[at].len() > 1 {
            for item in 0..recipe.shapes[at].len() {
                let mut candidate = recipe.clone();
                candidate.shapes[at].remove(item);
                candidates.push(candidate);
            }
        }
    }
    // A choice says which path failed, so it stays in sight.
    for param in op.params.iter().filter(|param| !param.is_required() && param.ty != ParamType::Choice) {
        let mut candidate = recipe.clone();
        candidate.params.remove(&param.name);
        candidates.push(candidate);
    }
    candidates
}

fn without_axis(recipe: &Recipe, size: &Size) -> Recipe {
    let mut candidate = recipe.clone();
    let mut places = size.places.clone();
    places.sort_by_key(|place| place.axis);
    for place in places.into_iter().rev() {
        candidate.shapes[place.input][place.item].remove(place.axis);
    }
    candidate
}

/// One size lowered, or two of which one may have to stay a multiple of the other.
fn lowered(sizes: &[Size]) -> Vec<Vec<Size>> {
    let with = |changes: &[(usize, usize)]| {
        let mut sizes = sizes.to_vec();
        changes.iter().for_each(|&(at, value)| sizes[at].value = value);
        sizes
    };
    let mut candidates = Vec::new();
    let each = || sizes.iter().map(|size| size.value).enumerate().filter(|&(_, value)| value > 1);
    for (at, value) in each() {
        candidates.extend((1..value.min(4)).map(|least| with(&[(at, least)])));
    }
    for (at, value) in each() {
        for (other, multiple) in each().filter(|&(other, multiple)| other != at && multiple % value == 0) {
            for factor in [1, 2, value / 2] {
                candidates.push(with(&[(at, factor), (other, multiple / value * factor)]));
            }
        }
    }
    // A power of two less keeps what is left over after whole vectors and tiles.
    for (at, value) in each() {
        let steps = (0..=(value - 1).ilog2()).rev().map(|bit| value - (1 << bit));
        candidates.extend([value / 2].into_iter().chain(steps).map(|lower| with(&[(at, lower)])));
    }
    candidates
}

fn with_plainer_values(recipe: &Recipe) -> Vec<Recipe> {
    let each = recipe.fills.iter().enumerate().filter_map(|(at, fill)| {
        let mut candidate = recipe.clone();
        candidate.fills[at] = plainer(fill)?;
        Some(candidate)
    });
    each.collect()
}

fn plainer(fill: &Fill) -> Option<Fill> {
    match fill {
        Fill::Floats(floats) if *floats != Floats::Signed => Some(Fill::Floats(Floats::Signed)),
        Fill::Integers(integers) if integers.stray.is_some() => {
            let mut integers = integers.clone();
            integers.stray = None;
            Some(Fill::Integers(integers))
        }
        _ => None,
    }
}
