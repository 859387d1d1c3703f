//! The special registers whose values are fixed for a thread.

use crate::address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    BlocksInCluster(usize),
    RankInCluster,
    RanksInCluster,
    Lane,
    Warp,
    LaneMask {
        below: bool,
        own: bool,
        above: bool,
    },
    DynamicSharedBytes,
    /// A half of the workspace's address, or zero unless the launch is cooperative.
    Workspace {
        shift: u32,
    },
}

/// Where a block is in its launch.
pub(crate) struct Position {
    pub block: [u32; 3],
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub cluster: [u32; 3],
    pub shared_bytes: u32,
    pub is_cooperative: bool,
}

impl Position {
    /// The `threadIdx` of the block's thread with this number.
    pub(crate) fn thread(&self, number: u32) -> [u32; 3] {
        let [width, height, _] = self.threads;
        [number % width, number / width % height, number / width / height]
    }
}

impl Special {
    pub(super) fn named(name: &str) -> Option<Self> {
        if let Some((vector, axis)) = name.split_once('.') {
            let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
            return Some(match vector {
                "%tid" => Self::Thread(axis),
                "%ntid" => Self::Threads(axis),
                "%ctaid" => Self::Block(axis),
                "%nctaid" => Self::Blocks(axis),
                "%clusterid" => Self::Cluster(axis),
                "%nclusterid" => Self::Clusters(axis),
                "%cluster_ctaid" => Self::BlockInCluster(axis),
                "%cluster_nctaid" => Self::BlocksInCluster(axis),
                _ => return None,
            });
        }
        Some(match name {
            "%cluster_ctarank" => Self::RankInCluster,
            "%cluster_nctarank" => Self::RanksInCluster,
            "%laneid" => Self::Lane,
            "%warpid" => Self::Warp,
            "%lanemask_eq" => Self::LaneMask { below: false, own: true, above: false },
            "%lanemask_lt" => Self::LaneMask { below: true, own: false, above: false },
            "%lanemask_le" => Self::LaneMask { below: true, own: true, above: false },
            "%lanemask_gt" => Self::LaneMask { below: false, own: false, above: true },
            "%lanemask_ge" => Self::LaneMask { below: false, own: true, above: true },
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            // The manual leaves all 32 to the driver. These two are what `cooperative_groups.h` reads.
            "%envreg1" => Self::Workspace { shift: 32 },
            "%envreg2" => Self::Workspace { shift: 0 },
            _ => return None,
        })
    }

    /// Whether all threads of a block have the same value. The others are the same in every block.
    pub(crate) fn is_uniform(self) -> bool {
        !matches!(self, Self::Thread(_) | Self::Lane | Self::Warp | Self::LaneMask { .. })
    }

    /// For the block's thread with this number.
    pub(crate) fn value(self, position: &Position, thread: u32) -> u32 {
        let Position { block, blocks, threads, cluster, shared_bytes, is_cooperative } = *position;
        let in_cluster = |axis: usize| block[axis] % cluster[axis];
        match self {
            Self::Thread(axis) => position.thread(thread)[axis],
            Self::Threads(axis) => threads[axis],
            Self::Block(axis) => block[axis],
            Self::Blocks(axis) => blocks[axis],
            Self::Cluster(axis) => block[axis] / cluster[axis],
            Self::Clusters(axis) => blocks[axis] / cluster[axis],
            Self::BlockInCluster(axis) => in_cluster(axis),
            Self::BlocksInCluster(axis) => cluster[axis],
            Self::RankInCluster => in_cluster(0) + cluster[0] * (in_cluster(1) + cluster[1] * in_cluster(2)),
            Self::RanksInCluster => cluster.iter().product(),
            Self::Lane => thread % 32,
            Self::Warp => thread / 32,
            Self::LaneMask { below, own, above } => {
                let lane = 1u32 << (thread % 32);
                let parts = [(below, lane - 1), (own, lane), (above, !(lane | (lane - 1)))];
                parts.iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, lanes)| lanes).sum()
            }
            Self::DynamicSharedBytes => shared_bytes,
            Self::Workspace { shift } if is_cooperative => (address::WORKSPACE >> shift) as u32,
            Self::Workspace { .. } => 0,
        }
    }
}
