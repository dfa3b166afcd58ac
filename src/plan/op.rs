//! The operations and their properties.

use crate::choice::choice;

/// The header that precedes a tagged message's payload on the wire.
pub const TAG_HEADER_BYTES: u32 = 16;
/// The ordinary receives that mlx5 needs posted on a tag-matching SRQ at all times. No credit stands for them.
pub const TAG_SPARE_RECEIVES: u32 = 33;
pub const ATOMIC_BYTES: u32 = 8;

choice! {
    Op {
        Send = "send",
        SendImm = "send-imm",
        Write = "write",
        WriteImm = "write-imm",
        Read = "read",
        FetchAdd = "fetch-add",
        CmpSwap = "cmp-swap",
        Tagged = "tagged",
    }
}

/// A send WR's opcode, apart from its immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    Write,
    Read,
    FetchAdd,
    CmpSwap,
}

/// What differs between operations. Other modules test these properties instead of comparing an
/// operation with a variant.
#[derive(Clone, Copy, Debug)]
pub struct OpProperties {
    pub verb: Verb,
    pub has_immediate: bool,
    /// Whether a message starts with a tag-matching header and is received on a tag-matching SRQ.
    pub is_tagged: bool,
    /// Whether the target gets a CQE, for which it must have posted a receive.
    pub completes_at_target: bool,
}

impl Op {
    pub const fn properties(self) -> OpProperties {
        const fn plain(verb: Verb, completes_at_target: bool) -> OpProperties {
            OpProperties {
                verb,
                has_immediate: false,
                is_tagged: false,
                completes_at_target,
            }
        }
        match self {
            Self::Send => plain(Verb::Send, true),
            Self::SendImm => OpProperties {
                has_immediate: true,
                ..plain(Verb::Send, true)
            },
            Self::Write => plain(Verb::Write, false),
            Self::WriteImm => OpProperties {
                has_immediate: true,
                ..plain(Verb::Write, true)
            },
            Self::Read => plain(Verb::Read, false),
            Self::FetchAdd => plain(Verb::FetchAdd, false),
            Self::CmpSwap => plain(Verb::CmpSwap, false),
            Self::Tagged => OpProperties {
                is_tagged: true,
                ..plain(Verb::Send, true)
            },
        }
    }

    pub const fn verb(self) -> Verb {
        self.properties().verb
    }

    pub const fn is_tagged(self) -> bool {
        self.properties().is_tagged
    }

    /// Whether the target sees no completion.
    pub const fn is_one_sided(self) -> bool {
        !self.properties().completes_at_target
    }

    pub const fn is_atomic(self) -> bool {
        self.verb().is_atomic()
    }

    pub const fn fetches(self) -> bool {
        self.verb().fetches()
    }

    pub const fn is_addressed(self) -> bool {
        self.verb().is_addressed()
    }
}

impl Verb {
    pub const fn is_atomic(self) -> bool {
        match self {
            Self::FetchAdd | Self::CmpSwap => true,
            Self::Send | Self::Write | Self::Read => false,
        }
    }

    /// Whether data flows back to the end that posts.
    pub const fn fetches(self) -> bool {
        match self {
            Self::Read | Self::FetchAdd | Self::CmpSwap => true,
            Self::Send | Self::Write => false,
        }
    }

    /// Whether the WR has an address and an rkey in the other end's memory.
    pub const fn is_addressed(self) -> bool {
        match self {
            Self::Write | Self::Read | Self::FetchAdd | Self::CmpSwap => true,
            Self::Send => false,
        }
    }
}
