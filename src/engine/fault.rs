//! Ranks errors. One failure causes others at both ends, and the user should see the original one.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::rdma::Completion;
use crate::trace::WcStatus;

/// How likely an error is to be the original failure, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Certainty {
    /// A flushed WR, which shows only that something else failed first.
    Flush,
    /// An error that may be the result of a failure that the other end can explain.
    Symptom,
    /// An error that explains the failure by itself.
    Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub error: Error,
    pub certainty: Certainty,
    /// Whether messages stopped being delivered. A check of the network path may then explain why.
    #[serde(default)]
    pub is_undelivered: bool,
    /// Whether the other end reported this fault, in which case it is not sent back.
    #[serde(skip)]
    pub is_from_peer: bool,
}

impl Fault {
    pub fn symptom(error: Error) -> Self {
        Self {
            certainty: Certainty::Symptom,
            ..error.into()
        }
    }

    /// A fault for messages that stopped being delivered for no known reason.
    pub fn undelivered(error: Error) -> Self {
        Self {
            is_undelivered: true,
            ..Self::symptom(error)
        }
    }

    /// The fault for a failed CQE. `what` names the operation, such as "sending on connection 2,
    /// message 17".
    #[cold]
    pub fn of_completion(completion: &Completion, what: impl Display) -> Self {
        let status = completion.status();
        let vendor = completion.raw().vendor_err;
        let error = Error::failed(format!(
            "{what} failed with {} (vendor code {vendor:#x})",
            status.name()
        ));
        let certainty = match status {
            WcStatus::FLUSHED => Certainty::Flush,
            _ if status.is_caused_by_peer() => Certainty::Symptom,
            _ => Certainty::Cause,
        };
        let is_undelivered = status == WcStatus::RETRY_EXC_ERR;
        Self {
            certainty,
            is_undelivered,
            ..error.help(status.usual_causes()).into()
        }
    }

    /// Stores this fault in `kept`, unless that already holds one of equal or higher certainty.
    #[cold]
    pub fn keep_if_more_certain(self, kept: &mut Option<Self>) {
        if kept
            .as_ref()
            .is_none_or(|kept| self.certainty > kept.certainty)
        {
            *kept = Some(self);
        }
    }

    #[must_use]
    pub fn map(self, change: impl FnOnce(Error) -> Error) -> Self {
        Self {
            error: change(self.error),
            ..self
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self {
            error,
            certainty: Certainty::Cause,
            is_undelivered: false,
            is_from_peer: false,
        }
    }
}

/// The error for a CQE that matches no outstanding WR.
#[cold]
pub fn unexpected_cqe() -> Error {
    Error::failed("the device returned a completion for a request that is not outstanding")
        .help("this is a fault in its driver: update rdma-core and the kernel")
}
