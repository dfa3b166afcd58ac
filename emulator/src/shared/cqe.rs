//! A CQE, as it passes between processes and waits in a CQ.

/// Values of `Cqe::frees`: which queue slots are freed when the CQE is polled.
pub const FREES_NOTHING: u32 = 0;
pub const FREES_SENDS: u32 = 1;
pub const FREES_RECEIVE: u32 = 2;
pub const FREES_SRQ_RECEIVE: u32 = 3;
pub const FREES_TAG: u32 = 4;
pub const FREES_LIST_OPERATIONS: u32 = 5;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Cqe {
    /// True times: when the WR completes, and when it left the sender.
    pub due: u64,
    pub posted: u64,
    pub wr_id: u64,
    pub tag: u64,
    /// The buffer that the CPU touches when it polls this CQE, or 0.
    pub scatter_to: u64,
    pub status: u32,
    pub vendor_err: u32,
    pub opcode: u32,
    pub flags: u32,
    pub byte_len: u32,
    pub imm: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub slid: u16,
    pub sl: u16,
    pub app_ctx: u32,
    pub round_trip_ns: u32,
    pub frees: u32,
    /// The number of the QP or SRQ whose slots are freed.
    pub queue: u32,
    /// How many WRs are freed, or for `FREES_TAG` the tag's slot.
    pub amount: u32,
}
