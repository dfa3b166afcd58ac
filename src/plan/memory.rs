//! Where an end keeps its messages' buffers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::check::require;
use super::{Plan, Side};
use crate::error::{Error, Result};

/// Spelled the same in flags, files and on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Memory {
    #[default]
    Host,
    HugePages,
    /// The GPU with this number in CUDA's order.
    Cuda(u16),
    /// The GPU with this number in HIP's order.
    Rocm(u16),
}

impl Memory {
    /// The spellings without a GPU's number.
    pub const KINDS: [&str; 4] = ["host", "hugepages", "cuda", "rocm"];

    /// An entry of `--gpus`.
    pub fn parse_gpu(text: &str) -> Result<Self, String> {
        let gpu = text.parse().ok().filter(|memory: &Self| memory.is_gpu());
        gpu.ok_or_else(|| "expected cuda:N or rocm:N".to_owned())
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_) | Self::Rocm(_))
    }
}

impl Plan {
    /// The flag and value that put this side's buffers in a GPU, if they are in one.
    fn gpu_flag(&self, side: Side) -> Option<String> {
        let memory = self.memory_of(side);
        let flag = match side {
            Side::Client => "--memory",
            Side::Server => "--peer-memory",
        };
        memory.is_gpu().then(|| format!("{flag} {memory}"))
    }

    /// A side that takes its messages' payloads from a GPU, if there is one.
    pub(super) fn gpu_sender(&self) -> Option<Side> {
        Side::ALL
            .iter()
            .copied()
            .find(|&side| self.memory_of(side).is_gpu() && self.sends(side) && !self.op.fetches())
    }

    /// Refuses whatever would make the CPU read or write a buffer in a GPU.
    pub(super) fn check_memory(&self) -> Result<()> {
        let Some(flag) = Side::ALL.iter().find_map(|&side| self.gpu_flag(side)) else {
            return Ok(());
        };
        require(!self.polls_memory(), || {
            Error::usage(format!(
                "write ping-pong polls its buffer with the CPU, which cannot read {flag}"
            ))
            .help("use --op write-imm")
        })?;
        require(!self.op.is_tagged(), || {
            Error::usage(format!(
                "--op tagged keeps a header in each buffer for the CPU, which cannot reach {flag}"
            ))
            .help("use --op send, or host memory")
        })?;
        match self.gpu_sender().and_then(|side| self.gpu_flag(side)) {
            Some(flag) if self.inline > 0 => Err(Error::usage(format!(
                "--inline {} copies each message with the CPU, which cannot read {flag}",
                self.inline
            ))
            .help("leave out --inline")),
            _ => Ok(()),
        }
    }
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let memory = match text.split_once(':') {
            None if text == "host" => Some(Self::Host),
            None if text == "hugepages" => Some(Self::HugePages),
            Some(("cuda", number)) => number.parse().ok().map(Self::Cuda),
            Some(("rocm", number)) => number.parse().ok().map(Self::Rocm),
            _ => None,
        };
        memory.ok_or_else(|| "expected host, hugepages, cuda:N or rocm:N".to_owned())
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::HugePages => f.write_str("hugepages"),
            Self::Cuda(number) => write!(f, "cuda:{number}"),
            Self::Rocm(number) => write!(f, "rocm:{number}"),
        }
    }
}

impl From<Memory> for String {
    fn from(memory: Memory) -> Self {
        memory.to_string()
    }
}

impl TryFrom<String> for Memory {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
