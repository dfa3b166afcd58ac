//! Faults on demand: `KIND=N[+N...][:OPTION=VALUE...]`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::report;
use crate::settings::{SETTINGS, number};
use crate::sys::*;

#[derive(Clone, Copy, PartialEq)]
pub enum FaultKind {
    SendError,
    RecvError,
    Corrupt,
    Drop,
    Duplicate,
    Swap,
    Remove,
    LinkDown,
    LinkSilent,
    FailCall,
    RemoveAtCall,
    Busy,
    BusyLose,
    Signal,
    SignalAtCall,
    LoseLookupReply,
}

const KINDS: [(&str, FaultKind); 16] = [
    ("send-error", FaultKind::SendError),
    ("recv-error", FaultKind::RecvError),
    ("corrupt", FaultKind::Corrupt),
    ("drop", FaultKind::Drop),
    ("duplicate", FaultKind::Duplicate),
    ("swap", FaultKind::Swap),
    ("remove", FaultKind::Remove),
    ("link-down", FaultKind::LinkDown),
    ("link-silent", FaultKind::LinkSilent),
    ("fail-call", FaultKind::FailCall),
    ("remove-at-call", FaultKind::RemoveAtCall),
    ("busy", FaultKind::Busy),
    ("busy-lose", FaultKind::BusyLose),
    ("signal", FaultKind::Signal),
    ("signal-at-call", FaultKind::SignalAtCall),
    ("lose-lookup-reply", FaultKind::LoseLookupReply),
];

pub struct Fault {
    pub kind: FaultKind,
    name: &'static str,
    /// Which of the counted calls or messages trigger the fault, from 1.
    pub ordinals: Vec<u64>,
    /// Only messages of length `len` are counted, and none of length `not_len`.
    pub len: Option<u32>,
    not_len: Option<u32>,
    pub status: ibv_wc_status,
    pub vendor: u32,
    pub offset: usize,
    pub errno: c_int,
    signal: c_int,
    count: AtomicU64,
}

impl Fault {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut parts = text
            .split(':')
            .map(|part| part.split_once('=').ok_or(format!("`{part}` lacks `=`")));
        let (name, ordinals) = parts.next().expect("split yields at least one part")?;
        let (name, kind) = KINDS
            .into_iter()
            .find(|kind| kind.0 == name)
            .ok_or(format!("no fault is called `{name}`"))?;
        let mut fault = Self {
            kind,
            name,
            ordinals: ordinals.split('+').map(number).collect::<Result<_, _>>()?,
            len: None,
            not_len: None,
            status: if kind == FaultKind::RecvError {
                IBV_WC_LOC_LEN_ERR
            } else {
                IBV_WC_RETRY_EXC_ERR
            },
            vendor: 0,
            offset: 0,
            errno: libc::ENOMEM,
            signal: libc::SIGKILL,
            count: AtomicU64::new(0),
        };
        for part in parts {
            match part? {
                ("len", value) => fault.len = Some(number(value)?),
                ("not-len", value) => fault.not_len = Some(number(value)?),
                ("number", value) => fault.signal = number(value)?,
                ("status", value) => fault.status = number(value)?,
                ("vendor", value) => fault.vendor = number(value)?,
                ("offset", value) => fault.offset = number(value)?,
                ("errno", value) => fault.errno = number(value)?,
                (option, _) => return Err(format!("no option is called `{option}`")),
            }
        }
        if fault.ordinals.contains(&0) {
            return Err("occasions are counted from 1".to_owned());
        }
        if fault.status == IBV_WC_SUCCESS || fault.errno <= 0 {
            return Err("a status or an errno is above 0".to_owned());
        }
        Ok(fault)
    }

    fn counts(&self, len: Option<u32>) -> bool {
        (self.len.is_none() || self.len == len) && (self.not_len.is_none() || self.not_len != len)
    }

    pub fn send_signal(&self) {
        // SAFETY: no preconditions.
        unsafe { libc::kill(libc::getpid(), self.signal) };
    }
}

/// Counts a call or message for the faults of one kind, and returns the fault that it triggers, if any. `what` names it
/// in the report, and `len` is a message's length.
pub fn triggered(kind: FaultKind, what: &str, len: Option<u32>) -> Option<&'static Fault> {
    let mut triggered = None;
    for fault in SETTINGS
        .faults
        .iter()
        .filter(|fault| fault.kind == kind && fault.counts(len))
    {
        let ordinal = fault.count.fetch_add(1, Relaxed) + 1;
        if fault.ordinals.contains(&ordinal) {
            report::note(&format!("fault {}={ordinal} struck {what}", fault.name));
            triggered = Some(fault);
        }
    }
    triggered
}
