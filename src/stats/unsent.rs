//! A paced run can end with messages that were due but never sent. This decides how they could have
//! changed a figure.

use super::{Aggregate, Comparison, Quantity, Statistic, Stream, Summary, Total};
use crate::error::Error;

/// The ways in which those messages could move a figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UnsentEffect {
    None,
    CanRaise,
    CanLower,
    Either,
}

impl UnsentEffect {
    pub fn on(statistic: &Statistic, stream: &Stream, summary: &Summary) -> Self {
        let Some(plan) = summary
            .plan()
            .filter(|_| summary.lacks_due_messages(stream))
        else {
            return Self::None;
        };
        let raises_if = |is_possible| {
            if is_possible {
                Self::CanRaise
            } else {
                Self::None
            }
        };
        match statistic.quantity {
            Quantity::Time(_, Aggregate::Min) => Self::CanLower,
            Quantity::Time(_, Aggregate::Max) => Self::CanRaise,
            Quantity::Time(..) => Self::Either,
            Quantity::Total(
                Total::Messages | Total::Bytes | Total::MessagesPerSecond | Total::BitsPerSecond,
            ) => Self::CanRaise,
            Quantity::Total(Total::Lost | Total::Duplicates | Total::Reordered) => {
                raises_if(plan.transport.can_lose())
            }
            Quantity::Total(Total::Unexpected) => raises_if(plan.op.is_tagged()),
            Quantity::Total(Total::Errors | Total::Unsent) => Self::None,
        }
    }

    /// Whether sending those messages could have broken a comparison that holds.
    pub fn could_break(self, comparison: Comparison) -> bool {
        match self {
            Self::None => false,
            Self::CanRaise => !matches!(comparison, Comparison::AtLeast | Comparison::Greater),
            Self::CanLower => !matches!(comparison, Comparison::AtMost | Comparison::Less),
            Self::Either => true,
        }
    }

    pub fn error() -> Error {
        Error::failed("messages that were due were never sent, and they could have changed it")
            .help("lower --rate, or give --count instead of --duration to send them all")
    }
}
