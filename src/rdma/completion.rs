//! Completions, copied out of a CQ so that its batch can end before anything is posted.

use bitflags::bitflags;

use crate::sys;
use crate::trace::WcStatus;

bitflags! {
    /// A set of CQE fields.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CqeFields: u32 {
        const BYTE_LEN = sys::IBV_WC_EX_WITH_BYTE_LEN;
        const IMM = sys::IBV_WC_EX_WITH_IMM;
        const QP_NUM = sys::IBV_WC_EX_WITH_QP_NUM;
        const SRC_QP = sys::IBV_WC_EX_WITH_SRC_QP;
        const SLID = sys::IBV_WC_EX_WITH_SLID;
        const SL = sys::IBV_WC_EX_WITH_SL;
        const DLID_PATH_BITS = sys::IBV_WC_EX_WITH_DLID_PATH_BITS;
        const TIMESTAMP = sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
        const CVLAN = sys::IBV_WC_EX_WITH_CVLAN;
        const FLOW_TAG = sys::IBV_WC_EX_WITH_FLOW_TAG;
        const TM_INFO = sys::IBV_WC_EX_WITH_TM_INFO;
        const WALLCLOCK = sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        /// Every CQ has the opcode and the flags without being asked, so verbs has no bit for them.
        const OPCODE = 1 << 29;
        const FLAGS = 1 << 30;
        /// Only plain CQs have the P_Key index.
        const PKEY_INDEX = 1 << 31;
    }
}

impl CqeFields {
    pub const NONE: Self = Self::empty();
    /// The fields that are not among verbs' `IBV_WC_EX_WITH_` flags.
    const WITHOUT_FLAG: Self = Self::OPCODE.union(Self::FLAGS).union(Self::PKEY_INDEX);
    /// What `ibv_poll_cq` fills.
    pub(super) const PLAIN: Self =
        Self::from_bits_retain(sys::IBV_WC_STANDARD_FLAGS).union(Self::WITHOUT_FLAG);

    /// For `ibv_cq_init_attr_ex.wc_flags`.
    pub(super) fn wc_flags(self) -> u64 {
        self.difference(Self::WITHOUT_FLAG).bits().into()
    }
}

/// A CQE. Only the fields that the CQ was told to read are valid, and in a failed CQE only the
/// `wr_id`, status, vendor error and QP number.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Completion(pub(super) sys::ibv_wc);

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline]
    pub fn set_id(&mut self, id: u64) {
        self.0.wr_id = id;
    }

    #[inline]
    pub fn succeeded(&self) -> bool {
        self.0.status == sys::IBV_WC_SUCCESS
    }

    pub fn status(&self) -> WcStatus {
        WcStatus(self.0.status.try_into().unwrap_or(u8::MAX))
    }

    #[inline]
    pub fn byte_len(&self) -> u32 {
        self.0.byte_len
    }

    /// This CQE with only the 14 bits of `byte_len` that a datagram can need. bnxt_re before rdma-core 46 leaves other
    /// fields in the rest.
    #[inline]
    pub fn of_datagram(mut self) -> Self {
        self.0.byte_len &= 0x3fff;
        self
    }

    /// The immediate data in host order, if the message had any. Needs [`CqeFields::FLAGS`] too.
    pub fn immediate(&self) -> Option<u32> {
        // SAFETY: both members of the union are plain 32-bit numbers.
        (self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0)
            .then(|| u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data }))
    }

    /// Whether a tagged message landed in a tag's buffer. Needs [`CqeFields::FLAGS`].
    pub fn is_tag_match(&self) -> bool {
        self.0.wc_flags & sys::IBV_WC_TM_DATA_VALID != 0
    }

    /// The `ibv_wc`, for fields that need no conversion.
    #[inline]
    pub fn raw(&self) -> &sys::ibv_wc {
        &self.0
    }
}

/// The CQE fields that only extended CQs have.
#[derive(Clone, Copy, Debug, Default)]
pub struct CqeExtras {
    pub ticks: u64,
    pub wallclock: u64,
    pub tag: u64,
    pub flow_tag: u32,
    pub cvlan: u16,
}

/// What one poll returned.
pub struct Completions {
    pub(super) entries: Box<[Completion]>,
    pub(super) extras: Box<[CqeExtras]>,
    pub(super) len: usize,
    /// See [`Completions::check_consecutive`].
    pub(super) is_consecutive: bool,
}

impl Completions {
    /// Builds a poll's result for tests.
    #[cfg(test)]
    pub fn from_cqes(completions: &[(sys::ibv_wc, CqeExtras)]) -> Self {
        Self {
            entries: completions.iter().map(|&(wc, _)| Completion(wc)).collect(),
            extras: completions.iter().map(|&(_, extras)| extras).collect(),
            len: completions.len(),
            is_consecutive: false,
        }
    }

    /// Allocates room for `batch` CQEs.
    pub fn with_capacity(batch: usize) -> Self {
        assert!(batch > 0);
        Self {
            entries: vec![Completion::default(); batch].into(),
            extras: vec![CqeExtras::default(); batch].into(),
            len: 0,
            is_consecutive: false,
        }
    }

    #[inline]
    pub fn entries(&self) -> &[Completion] {
        &self.entries[..self.len]
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.len = 0;
        self.is_consecutive = false;
    }

    /// Adds a CQE that has only a `wr_id`, for an arrival that was found without a CQ.
    #[inline(always)]
    pub fn push_success(&mut self, id: u64) {
        let wc = &mut self.entries[self.len].0;
        (wc.wr_id, wc.status) = (id, sys::IBV_WC_SUCCESS);
        self.len += 1;
    }

    /// Checks whether all CQEs succeeded, have consecutive `wr_id`s and, if `length` is given, have
    /// that length, and remembers the answer. Most polls pass, and their CQEs then need no
    /// individual handling.
    #[inline(always)]
    pub fn check_consecutive(&mut self, length: Option<u32>) -> bool {
        self.is_consecutive = are_consecutive(self.entries(), length);
        self.is_consecutive
    }

    /// The result of [`Completions::check_consecutive`], or false if the CQEs have changed since.
    #[inline]
    pub fn is_consecutive(&self) -> bool {
        self.is_consecutive
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == self.entries.len()
    }

    #[inline]
    pub fn extras(&self) -> &[CqeExtras] {
        &self.extras[..self.len]
    }

    /// Keeps, in order, the CQEs for which `keep` returns true. `keep` may modify them.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Completion, &mut CqeExtras) -> bool) {
        let entries = &mut self.entries[..self.len];
        let extras = &mut self.extras[..self.len];
        let mut kept = 0;
        for index in 0..entries.len() {
            if keep(&mut entries[index], &mut extras[index]) {
                if kept != index {
                    entries[kept] = entries[index];
                    extras[kept] = extras[index];
                }
                kept += 1;
            }
        }
        self.len = kept;
        self.is_consecutive = false;
    }
}

#[inline(always)]
fn are_consecutive(completions: &[Completion], length: Option<u32>) -> bool {
    let Some(mut next_id) = completions.first().map(Completion::id) else {
        return false;
    };
    let mut follows = |completion: &Completion| {
        let is_next =
            completion.id() == std::mem::replace(&mut next_id, completion.id().wrapping_add(1));
        is_next
            && completion.succeeded()
            && length.is_none_or(|length| completion.byte_len() == length)
    };
    if let [only] = completions {
        return follows(only);
    }
    // The loop is unrolled by four, which removes most of its overhead.
    let (fours, rest) = completions.as_chunks();
    for [first, second, third, fourth] in fours {
        if !(follows(first) && follows(second) && follows(third) && follows(fourth)) {
            return false;
        }
    }
    rest.iter().all(follows)
}
