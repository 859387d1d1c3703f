//! The sizes that a call's shapes are made of, and how to change one without breaking the op's patterns.

use anyhow::Result;
use opdock_host::manifest::{Axis, Expr, OpSchema, Pattern};

use super::recipe::{Params, Recipe};
use crate::invent::{self, InputShapes, Sizes, axes_at_rank};

/// One axis of one input tensor.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub input: usize,
    pub item: usize,
    pub axis: usize,
}

/// A size that can change on its own.
#[derive(Clone)]
pub struct Size {
    /// Its name in the patterns, or else that of its first place, such as `x.shape[1]`.
    pub name: String,
    pub is_named: bool,
    pub value: usize,
    /// There are none for a param that the patterns only compute with.
    pub places: Vec<Place>,
}

/// An op's schema, with its inputs' patterns parsed.
pub struct Form {
    op: OpSchema,
    /// An input that has the shape of another has that one's pattern.
    patterns: Vec<Option<Pattern>>,
    names: Vec<String>,
}

impl Form {
    pub fn new(op: &OpSchema) -> Result<Self> {
        let mut patterns: Vec<Option<Pattern>> = Vec::new();
        for input in &op.inputs {
            let source = input.shape_of.as_deref().and_then(|name| op.input_index(name));
            patterns.push(invent::pattern(input)?.or_else(|| patterns[source?].clone()));
        }
        Ok(Self { op: op.clone(), patterns, names: invent::size_names(op)? })
    }

    /// The names in the patterns.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The sizes, as far as the op's declarations tie its axes together.
    pub fn sizes(&self, shapes: &[InputShapes], params: &Params) -> Vec<Size> {
        self.tied_sizes(shapes, params, |_, _| false)
    }

    /// The same, but an axis that the declarations leave free joins an earlier size of its value, if `ties` says so. A hook
    /// may need that.
    pub fn tied_sizes(
        &self,
        shapes: &[InputShapes],
        params: &Params,
        mut ties: impl FnMut(&Size, Place) -> bool,
    ) -> Vec<Size> {
        let mut sizes = self.param_sizes(params);
        // The position in `sizes` of each axis of `...`.
        let mut ellipsis = Vec::new();
        let mut free = Vec::new();
        for (place, value, axis) in self.axes(shapes) {
            let known = match axis {
                _ if self.source_of(place, shapes).is_some() => continue,
                Axis::Size(Expr::Name(name)) => sizes.iter().position(|size| size.name == *name),
                Axis::Ellipsis => ellipsis.get(self.step_in_ellipsis(place)).copied(),
                Axis::Any => {
                    free.push((place, value));
                    continue;
                }
                _ => continue,
            };
            match (known, axis) {
                (Some(at), _) => sizes[at].places.push(place),
                (None, Axis::Size(Expr::Name(name))) => {
                    sizes.push(Size { name: name.clone(), is_named: true, value, places: vec![place] });
                }
                (None, _) => {
                    ellipsis.push(sizes.len());
                    sizes.push(self.unnamed(place, value));
                }
            }
        }
        for (place, value) in free {
            match sizes.iter_mut().find(|size| size.value == value && ties(size, place)) {
                Some(size) => size.places.push(place),
                None => sizes.push(self.unnamed(place, value)),
            }
        }
        for (place, ..) in self.axes(shapes) {
            let source = self.source_of(place, shapes);
            if let Some(size) = source.and_then(|source| sizes.iter_mut().find(|size| size.places.contains(&source))) {
                size.places.push(place);
            }
        }
        sizes
    }

    /// The recipe with these values for its sizes. Named ones are raised until each axis like `k / 32` is whole.
    pub fn resized(&self, recipe: &Recipe, sizes: &[Size]) -> Result<Recipe> {
        let named = sizes.iter().filter(|size| size.is_named).map(|size| (size.name.clone(), size.value));
        let mut whole = Sizes { named: named.collect(), ellipsis: Vec::new(), other: 1 };
        if self.patterns.iter().flatten().any(Pattern::computes) {
            whole.make_whole(&self.op, &[])?;
        }
        let mut resized = recipe.clone();
        for size in sizes {
            let value = whole.named.get(&size.name).copied().unwrap_or(size.value);
            size.places.iter().for_each(|place| resized.shapes[place.input][place.item][place.axis] = value);
            if size.is_named && self.op.param_index(&size.name).is_some() {
                resized.params.insert(size.name.clone(), value.into());
            }
        }
        for (place, value, axis) in self.axes(&recipe.shapes) {
            if let Axis::Size(expr @ Expr::Apply(..)) = axis {
                resized.shapes[place.input][place.item][place.axis] = whole.size_of(expr).unwrap_or(value);
            }
        }
        Ok(resized)
    }

    /// Each axis, with its size and what its pattern says of it.
    fn axes<'a>(&'a self, shapes: &'a [InputShapes]) -> Vec<(Place, usize, &'a Axis)> {
        let mut axes = Vec::new();
        for (input, (pattern, shapes)) in self.patterns.iter().zip(shapes).enumerate() {
            for (item, shape) in shapes.iter().enumerate() {
                let said = pattern.as_ref().map(|pattern| axes_at_rank(pattern, shape.len())).unwrap_or_default();
                for (axis, &value) in shape.iter().enumerate() {
                    axes.push((Place { input, item, axis }, value, said.get(axis).copied().unwrap_or(&Axis::Any)));
                }
            }
        }
        axes
    }

    fn param_sizes(&self, params: &Params) -> Vec<Size> {
        let size = |name: &String| {
            let default = self.op.params[self.op.param_index(name)?].default.as_ref();
            let value = params.get(name).or(default)?.as_int()?.try_into().ok()?;
            Some(Size { name: name.clone(), is_named: true, value, places: Vec::new() })
        };
        self.names.iter().filter_map(size).collect()
    }

    /// The place whose size this one has through `shape_of`.
    fn source_of(&self, place: Place, shapes: &[InputShapes]) -> Option<Place> {
        let input = self.op.input_index(self.op.inputs[place.input].shape_of.as_deref()?)?;
        let item = if self.op.inputs[input].list { place.item } else { 0 };
        shapes[input].get(item).map(|_| Place { input, item, axis: place.axis })
    }

    fn step_in_ellipsis(&self, place: Place) -> usize {
        let axes = self.patterns[place.input].iter().flat_map(Pattern::axes);
        place.axis - axes.take_while(|axis| **axis != Axis::Ellipsis).count()
    }

    fn unnamed(&self, place: Place, value: usize) -> Size {
        let input = &self.op.inputs[place.input];
        let item = if input.list { format!("[{}]", place.item) } else { String::new() };
        Size {
            name: format!("{}{item}.shape[{}]", input.name, place.axis),
            is_named: false,
            value,
            places: vec![place],
        }
    }
}

/// The value of the size with this name, or 1 if a change of rank has removed it.
pub fn value_of(sizes: &[Size], name: &str) -> usize {
    sizes.iter().find(|size| size.name == name).map_or(1, |size| size.value)
}
