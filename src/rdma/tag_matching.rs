//! The header and the CQEs of hardware tag matching.

use super::Completion;
use crate::plan::TAG_HEADER_BYTES;
use crate::sys;

/// The header of an eager message: `struct ibv_tmh`.
pub fn tag_header(tag: u64) -> [u8; TAG_HEADER_BYTES as usize] {
    let mut header = [0; TAG_HEADER_BYTES as usize];
    header[0] = sys::IBV_TMH_EAGER as u8;
    header[8..].copy_from_slice(&tag.to_be_bytes());
    header
}

/// What a CQE of a tag-matching SRQ reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagCqe {
    /// An operation on the tag list is done.
    ListOperation,
    /// A message of several packets has matched a tag. A second CQE follows when its data is in.
    MatchWithoutData,
    /// A message has landed in the buffer of the tag that it matched.
    Expected,
    /// A message matched no tag, and has landed in an ordinary receive with its header.
    Unexpected,
    /// The opcode and the flags mean none of these.
    Invalid,
}

impl Completion {
    /// Needs the CQE's opcode and flags.
    pub fn tag_cqe(&self) -> TagCqe {
        match self.0.opcode {
            sys::IBV_WC_TM_ADD | sys::IBV_WC_TM_SYNC => TagCqe::ListOperation,
            _ if self.has_matched_tag() && !self.is_tag_match() => TagCqe::MatchWithoutData,
            sys::IBV_WC_TM_RECV if self.is_tag_match() => TagCqe::Expected,
            // mlx5's documentation and its library disagree on an unexpected message's opcode.
            sys::IBV_WC_TM_RECV | sys::IBV_WC_RECV if !self.is_tag_match() => TagCqe::Unexpected,
            _ => TagCqe::Invalid,
        }
    }

    /// Whether this is the CQE of a match, which alone carries the tag. A later one for the match's data does not.
    pub fn has_matched_tag(&self) -> bool {
        self.0.wc_flags & sys::IBV_WC_TM_MATCH != 0
    }

    /// Whether the NIC asks to be told how many unexpected messages software has handled.
    pub fn requests_tag_sync(&self) -> bool {
        self.0.wc_flags & sys::IBV_WC_TM_SYNC_REQ != 0
    }
}
