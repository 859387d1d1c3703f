//! What a launch can have besides its grid: cubins, and attributes.

use opdock_abi::raw;

/// For [`CudaContext::launch_with`](super::CudaContext::launch_with).
///
/// A host that knows no attributes would launch without them, so there a launch that has one is an error. Such a host
/// ignores cubins too, which is harmless: it uses the PTX.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct LaunchOptions {
    pub(super) cubins: &'static [&'static [u8]],
    cluster: Option<[u32; 3]>,
    is_cooperative: bool,
    starts_early: bool,
    priority: Option<i32>,
}

impl LaunchOptions {
    /// No cubins and no attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// The module's PTX as machine code, from `opdock ptx --cubin`. The host takes the first that the device can run,
    /// and the PTX if there is none. Give a module the same list at each launch.
    pub fn cubins(self, cubins: &'static [&'static [u8]]) -> Self {
        Self { cubins, ..self }
    }

    /// Groups the blocks into clusters with one to three axes, which must divide the grid's. It needs compute
    /// capability 9.0.
    pub fn cluster<const AXES: usize>(self, blocks: [usize; AXES]) -> Self {
        const { assert!(AXES <= 3, "a cluster has at most three axes") };
        let size = |axis| blocks.get(axis).map_or(1, |&size: &usize| size.try_into().unwrap_or(u32::MAX));
        Self { cluster: Some(std::array::from_fn(size)), ..self }
    }

    /// Has all blocks run at once, so that they can wait for each other. The launch fails if they cannot.
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// Lets the kernel start before the stream's last one has ended. It must run `griddepcontrol.wait` before it
    /// touches any tensor. It needs compute capability 9.0.
    pub fn programmatic_dependent_launch(self) -> Self {
        Self { starts_early: true, ..self }
    }

    /// A priority other than the stream's. Lower numbers go first.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority: Some(priority), ..self }
    }

    pub(super) fn attributes(&self) -> Vec<raw::LaunchAttribute> {
        let all = [
            (raw::LAUNCH_CLUSTER, self.cluster),
            (raw::LAUNCH_COOPERATIVE, self.is_cooperative.then_some([1, 0, 0])),
            (raw::LAUNCH_PROGRAMMATIC_DEPENDENT, self.starts_early.then_some([1, 0, 0])),
            (raw::LAUNCH_PRIORITY, self.priority.map(|priority| [priority as u32, 0, 0])),
        ];
        all.into_iter().filter_map(|(id, value)| Some(raw::LaunchAttribute { id, value: value? })).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::{CudaContext, Grid};
    use crate::kernel::KernelContext;
    use crate::services::Call;

    /// Takes launches of the first release's size only.
    unsafe extern "C" fn first_release(_: *const raw::Call, launch: *const raw::Launch) -> raw::Status {
        // SAFETY: the SDK passes a launch.
        if unsafe { (*launch).struct_size } == raw::Launch::FIRST_SIZE { raw::OK } else { raw::ERROR_HOST }
    }

    #[test]
    fn an_older_host_gets_the_ptx_and_no_launch_with_attributes() {
        let host = raw::Host { cuda_launch: Some(first_release), ..raw::Host::EMPTY };
        let frame = raw::Call { host: &host, ..raw::Call::EMPTY };
        // SAFETY: the frame outlives its uses, and its host runs no kernel.
        let launch = |options| unsafe {
            CudaContext::new(Call::from_raw(&frame)).launch_with(b"ptx", "k", Grid::new([2], [1]), (), options)
        };
        assert!(launch(LaunchOptions::new().cubins(&[b"cubin"])).is_ok());
        let refusal = launch(LaunchOptions::new().cluster([2])).unwrap_err().to_string();
        assert!(refusal.contains("kernel k has launch attributes, which need a newer opdock"), "{refusal}");
    }
}
