//! How Produce and Fetch responses point at a partition's new leader (KIP-951).

use super::prelude::*;

messages! {
    struct LeaderIdAndEpoch {
        leader_id: BrokerId = BrokerId::NONE,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
    }

    struct NodeEndpoint {
        node_id: BrokerId,
        host: String,
        port: i32,
        rack: Option<String>,
    }
}
