//! What members of a classic group tell each other through the coordinator.

use super::prelude::*;
use crate::wire::{EncodeError, Layout, Problem};

/// The newest version of both payloads. Later ones only append fields, so they are read as this one.
pub const CONSUMER_PROTOCOL_VERSION: i16 = 3;

messages! {
    struct ConsumerProtocolSubscription {
        topics: Vec<String>,
        user_data: Option<Bytes>,
        owned_partitions: Vec<ConsumerProtocolTopic> [1..],
        generation_id: i32 [2..] = -1,
        rack_id: Option<String> [3..],
    }

    struct ConsumerProtocolAssignment {
        assigned_partitions: Vec<ConsumerProtocolTopic>,
        user_data: Option<Bytes>,
    }

    struct ConsumerProtocolTopic {
        topic: String,
        partitions: Vec<i32>,
    }
}

/// A payload that starts with its own version, and is never flexible.
pub trait ConsumerPayload: Wire {
    fn encode(&self, version: i16) -> Result<Bytes, EncodeError> {
        let mut writer = Writer::new(Layout { version, flexible: false });
        version.write(&mut writer);
        self.write(&mut writer);
        Ok(writer.finish()?.into_bytes())
    }

    fn decode(bytes: Bytes) -> Result<Self, DecodeError> {
        let mut reader = Reader::new(bytes, Layout { version: 0, flexible: false });
        let version = reader.field("version")?;
        if version < 0 {
            return Err(Problem::NegativeVersion(version).into());
        }
        reader.set_layout(Layout { version, flexible: false });
        Self::read(&mut reader)
    }
}

impl ConsumerPayload for ConsumerProtocolSubscription {}
impl ConsumerPayload for ConsumerProtocolAssignment {}
