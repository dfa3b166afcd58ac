//! The steps of a run, for progress bars and errors.

use crate::choice::choice;
use crate::error::{Error, ErrorKind};

choice! {
    /// Each name completes "while ...".
    Phase {
        Connecting = "connecting",
        WaitingForServer = "waiting for the server",
        AgreeingOnPlan = "agreeing on the plan",
        Allocating = "allocating",
        MakingConnections = "making the connections",
        ProbingClocks = "probing the clocks",
        MovingMessages = "moving messages",
        /// ucmatose's protocol sends and receives in turn.
        Sending = "sending",
        Receiving = "receiving",
        Disconnecting = "disconnecting",
        FetchingRecords = "fetching the server's records",
        HandingOverRecords = "handing over the records",
    }
}

impl Phase {
    /// Prefixes the error's message with this phase.
    pub fn prefix(self, error: Error) -> Error {
        error.within(format_args!("while {self}"))
    }

    /// As [`Phase::prefix`], but only for failures and interruptions. The other errors are about
    /// the flags, so the phase would not help.
    pub fn prefix_failure(self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Failed | ErrorKind::Interrupted => self.prefix(error),
            ErrorKind::Usage | ErrorKind::Unsupported | ErrorKind::Threshold => error,
        }
    }
}
