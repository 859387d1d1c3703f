//! What a worker tells of a case that passed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Fault, recipe::Params};
use crate::invent::InputShapes;

#[derive(Serialize, Deserialize)]
pub struct Visit {
    pub kernel: usize,
    /// The host skipped the kernel, since it had nothing to write.
    pub is_idle: bool,
    /// It ran, and no input was empty.
    pub is_solid: bool,
    pub shapes: Vec<InputShapes>,
    /// With the defaults.
    pub params: Params,
    /// For each integer input, its lowest and highest number.
    pub integers: Vec<(usize, i64, i64)>,
    /// For each input that the op held to a range, each way to name the range's end.
    pub limits: Vec<(usize, String)>,
    pub checks: BTreeSet<Fault>,
    /// The declared axis along which the call was cut.
    pub independent_axis: Option<String>,
    /// How many elements of gradients were compared with finite differences.
    pub gradients: usize,
}
