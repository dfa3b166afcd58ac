//! One failure sets off others, at both ends. This picks the one worth showing.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::rdma::Completion;
use crate::trace::WcStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Certainty {
    /// A flush says only that something else failed first.
    Flush,
    /// The other end may know better.
    Symptom,
    Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub error: Error,
    pub certainty: Certainty,
    /// Whether messages stopped getting through, which a check of the path may then explain.
    #[serde(default)]
    pub is_undelivered: bool,
    /// Whether the other end reported it, so that it need not be told.
    #[serde(skip)]
    pub is_the_peers: bool,
}

impl Fault {
    pub fn symptom(error: Error) -> Self {
        Self {
            certainty: Certainty::Symptom,
            ..error.into()
        }
    }

    /// Messages stopped getting through, and nothing says why.
    pub fn undelivered(error: Error) -> Self {
        Self {
            is_undelivered: true,
            ..Self::symptom(error)
        }
    }

    /// `what` is, say, "the send on connection 2, message 17".
    #[cold]
    pub fn of_completion(completion: &Completion, what: impl Display) -> Self {
        let (status, vendor) = (completion.status(), completion.raw().vendor_err);
        let error = Error::failed(format!(
            "{what} failed with {} (vendor code {vendor:#x})",
            status.name()
        ));
        let certainty = match status {
            WcStatus::FLUSHED => Certainty::Flush,
            _ if status.is_consequence() => Certainty::Symptom,
            _ => Certainty::Cause,
        };
        let is_undelivered = status == WcStatus::RETRY_EXC_ERR;
        Self {
            certainty,
            is_undelivered,
            ..error.help(status.usual_causes()).into()
        }
    }

    /// Keeps the first of the most certain.
    #[cold]
    pub fn offer_to(self, kept: &mut Option<Self>) {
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
            is_the_peers: false,
        }
    }
}

#[cold]
pub fn phantom() -> Error {
    Error::failed("the device returned a completion for a request that is not outstanding")
        .help("this is a fault in its driver: update rdma-core and the kernel")
}
