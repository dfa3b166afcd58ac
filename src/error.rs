//! The one error type: what failed, why, and what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Decides the exit status, and how a sweep records a point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorKind {
    /// The flags cannot work on any device.
    Usage,
    /// The plan exceeds a device's capabilities or a server's limits.
    Unsupported,
    /// A `--require` threshold was missed.
    Threshold,
    Interrupted,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    #[serde(skip)]
    is_shown: bool,
}

/// Boxed, so that a `Result` fits in a register in the polling loop.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            help: None,
            is_shown: false,
        }))
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn panicked(thread: &str) -> Self {
        Self::failed(format!("{thread} panicked"))
            .help("this is a fault in cqtrace: please report it")
    }

    /// Sets the remedy.
    #[must_use]
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Says where the error happened, in front of its message.
    #[must_use]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Adds a circumstance after the message.
    #[must_use]
    pub fn noting(mut self, circumstance: impl fmt::Display) -> Self {
        self.0.message = format!("{} ({circumstance})", self.0.message);
        self
    }

    #[must_use]
    pub fn of_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Marks the error as printed, so that it only decides the exit status.
    #[must_use]
    pub fn already_shown(mut self) -> Self {
        self.0.is_shown = true;
        self
    }

    pub fn is_shown(&self) -> bool {
        self.0.is_shown
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn remedy(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    pub fn exit_status(&self) -> u8 {
        match self.kind() {
            ErrorKind::Failed | ErrorKind::Unsupported => 1,
            ErrorKind::Usage => 2,
            ErrorKind::Threshold => 3,
            ErrorKind::Interrupted => 130,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}
