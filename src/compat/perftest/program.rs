//! The eight programs: an operation, and whether bandwidth or latency is measured.

use serde::{Deserialize, Serialize};

use crate::choice::choice;

choice! {
    ProgramVerb {
        Send = "send",
        Write = "write",
        Read = "read",
        Atomic = "atomic",
    }
}

choice! {
    TestKind {
        Bandwidth = "bw",
        Latency = "lat",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub verb: ProgramVerb,
    pub kind: TestKind,
}

const NAMES: [[&str; 2]; 4] = [
    ["ib_send_bw", "ib_send_lat"],
    ["ib_write_bw", "ib_write_lat"],
    ["ib_read_bw", "ib_read_lat"],
    ["ib_atomic_bw", "ib_atomic_lat"],
];

impl Program {
    pub fn all() -> impl Iterator<Item = Self> {
        let of_verb = |&verb| TestKind::ALL.iter().map(move |&kind| Self { verb, kind });
        ProgramVerb::ALL.iter().flat_map(of_verb)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|program| program.name() == name)
    }

    pub fn name(self) -> &'static str {
        NAMES[self.verb as usize][self.kind as usize]
    }

    pub fn is_bandwidth(self) -> bool {
        self.kind == TestKind::Bandwidth
    }

    /// Whether the data comes back to the end that posts.
    pub fn fetches(self) -> bool {
        matches!(self.verb, ProgramVerb::Read | ProgramVerb::Atomic)
    }

    /// Whether each message is answered, so that half of a round trip is reported.
    pub fn is_pingpong(self) -> bool {
        !self.is_bandwidth() && !self.fetches()
    }
}
