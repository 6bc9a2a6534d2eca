//! Joins, stays in and leaves a group whose coordinator assigns (KIP-848).

use super::prelude::*;

messages! {
    struct ConsumerGroupHeartbeatRequest {
        group_id: String,
        member_id: String,
        member_epoch: i32,
        instance_id: Option<String>,
        rack_id: Option<String>,
        rebalance_timeout_ms: i32 = -1,
        subscribed_topic_names: Option<Vec<String>>,
        subscribed_topic_regex: Option<String> [1..],
        server_assignor: Option<String>,
        topic_partitions: Option<Vec<HeartbeatTopicPartitions>>,
    }

    struct HeartbeatTopicPartitions {
        topic_id: TopicId,
        partitions: Vec<i32>,
    }

    struct ConsumerGroupHeartbeatResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        member_id: Option<String>,
        member_epoch: i32,
        heartbeat_interval_ms: i32,
        assignment: Option<HeartbeatAssignment>,
    }

    struct HeartbeatAssignment {
        topic_partitions: Vec<HeartbeatTopicPartitions>,
    }
}

impl ConsumerGroupHeartbeatRequest {
    /// The member epoch that asks to join.
    pub const JOIN: i32 = 0;
    /// The member epoch that leaves for good.
    pub const LEAVE: i32 = -1;
    /// The member epoch with which a static member leaves, and has its partitions kept for its return.
    pub const STEP_OUT: i32 = -2;
}

nullable_struct!(HeartbeatAssignment);
