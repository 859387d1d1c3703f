//! Memory for the outputs that a caller did not give.

use opdock_abi::{Device, ElementType, Layout};

use super::context::Call;
use crate::error::{Result, ensure, error};
use crate::plan::OutputPlace;
use crate::tensor::{Algebra, Shape, Workspace};
use crate::{Allocation, Allocator, Describe, Tensor, TensorSpec, TensorView};

impl Call<'_> {
    /// A dense output for the kernel to write.
    #[inline]
    pub(super) fn new_dense(&self, place: &OutputPlace, spec: &TensorSpec) -> Result<Tensor> {
        if self.plan.falls_back() {
            return Tensor::dirty(known_shape(spec)?, spec.element, Device::Cpu, None);
        }
        self.new_result(place, spec)
    }

    /// A dense output for the caller to keep.
    #[inline]
    pub(super) fn new_result(&self, place: &OutputPlace, spec: &TensorSpec) -> Result<Tensor> {
        let wanted = Allocation { spec, shape: known_shape(spec)?, output: place.argument, item: place.item };
        Workspace { allocator: self.allocator(), ..self.asked.options.workspace }.output(&wanted)
    }

    /// Whether the host's own copy of an input is just what [`new_dense`](Self::new_dense) would make for `spec`.
    pub(super) fn can_become_result(&self, copy: &Tensor, spec: &TensorSpec) -> bool {
        let is_ours_to_allocate = self.plan.device == Device::Cpu && self.allocator().is_none();
        is_ours_to_allocate && spec.layout == Layout::Dense && copy.spec() == *spec
    }

    #[inline]
    fn allocator(&self) -> Option<&dyn Allocator> {
        self.asked.options.workspace.allocator.or_else(|| self.asked.op.binding().allocator())
    }

    /// A sparse output with the entries of `source`.
    pub(super) fn new_with_structure_of(
        &self,
        place: &OutputPlace,
        source: &TensorView<'_>,
        spec: &TensorSpec,
    ) -> Result<Tensor> {
        let fits = source.layout() == spec.layout && source.shape() == known_shape(spec)?;
        ensure!(fits, Contract, "it is {spec}, and cannot have the structure of {}", source.spec());
        let values = self.new_sparse_part(place, source.len(), spec.element)?;
        Tensor::with_structure_of(source, values, Workspace::on(self.asked.options.workspace.queue))
    }

    /// An output whose size the kernel has just told.
    pub(super) fn new_as_asked(&self, place: &OutputPlace, shape: Shape, entries: usize) -> Result<Tensor> {
        let planned =
            place.spec.as_ref().ok_or_else(|| error!(Contract, "the kernel allocated it, though it is absent"))?;
        let spec = TensorSpec { shape, ..*planned };
        let sizes = known_shape(&spec)?;
        let fits = Algebra::concrete().require_same_shape(planned.dims(), spec.dims())?;
        ensure!(fits, Contract, "the kernel asked for shape {sizes:?}, but it was inferred as {:?}", planned.dims());
        match spec.layout {
            Layout::Dense => self.new_dense(place, &spec),
            sparse => Tensor::dirty_sparse(sizes, entries, spec.element, sparse, |length, element| {
                self.new_sparse_part(place, length, element)
            }),
        }
    }

    fn new_sparse_part(&self, place: &OutputPlace, length: usize, element: ElementType) -> Result<Tensor> {
        let Workspace { allocator, queue } = self.asked.options.workspace;
        if allocator.is_some_and(|allocator| allocator.allocates_sparse_parts()) {
            return self.new_dense(place, &TensorSpec::new([length], element).with_device(self.plan.device));
        }
        Tensor::dirty(&[length], element, self.plan.kernel_device, queue)
    }
}

#[inline]
fn known_shape(spec: &TensorSpec) -> Result<&[usize]> {
    spec.shape().ok_or_else(|| error!(Contract, "{:?} is no shape", spec.dims()))
}
