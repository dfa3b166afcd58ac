//! What a run of cqtrace reported.

use std::time::SystemTime;

use serde_json::Value;

use crate::Result;

pub struct Run {
    summary: Value,
    exited: SystemTime,
}

impl Run {
    /// Fails unless every message has a row with a NIC timestamp, since a run that does less would be faster.
    pub fn new(summary: &str, exited: SystemTime) -> Result<Self> {
        let summary: Value = serde_json::from_str(summary)?;
        let streams = summary["streams"]
            .as_array()
            .ok_or("a run has no streams")?;
        let is_complete = |stream: &Value| {
            stream["rows"] == stream["messages"] && stream["rows"].as_u64() > Some(0)
        };
        let sent = &summary["streams"][0];
        if summary["client"]["timestamp_source"] != "nic"
            || !streams.iter().all(is_complete)
            || sent["post_to_completion_ns"]["count"] != sent["messages"]
        {
            return Err(format!("a run did not stamp every message: {}", summary["plan"]).into());
        }
        Ok(Self { summary, exited })
    }

    pub fn number(&self, pointer: &str) -> Result<f64> {
        let number = self.summary.pointer(pointer).and_then(Value::as_f64);
        number.ok_or_else(|| format!("the summary has no {pointer}").into())
    }

    /// The client's million sends a second, in a run that kept its records in memory.
    pub fn rate(&self) -> Result<f64> {
        if self.number("/client/polling/spooled_bytes")? > 0.0 {
            return Err("a run that was to fit in memory has spooled".into());
        }
        Ok(self.number("/streams/0/messages_per_second")? / 1e6)
    }

    /// The rows of a stream of sends: the client's sends and the server's receives.
    pub fn rows(&self) -> Result<f64> {
        Ok(self.number("/streams/0/rows")? + self.number("/streams/1/rows")?)
    }

    /// The time from the last message to the client's exit, which includes fetching the server's records.
    pub fn seconds_after(&self) -> Result<f64> {
        let ended_ns =
            self.number("/started_unix_ns")? + self.number("/totals/0/last_polled_ns")?;
        let exited = self.exited.duration_since(SystemTime::UNIX_EPOCH)?;
        Ok(exited.as_secs_f64() - ended_ns / 1e9)
    }
}
