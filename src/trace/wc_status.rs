//! A completion's status, with its name and its usual causes.

/// An `ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WcStatus(pub u8);

/// In the order of `enum ibv_wc_status`.
const NAMES: [&str; 24] = [
    "SUCCESS",
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
    "LOC_RDD_VIOL_ERR",
    "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",
    "INV_EECN_ERR",
    "INV_EEC_STATE_ERR",
    "FATAL_ERR",
    "RESP_TIMEOUT_ERR",
    "GENERAL_ERR",
    "TM_ERR",
    "TM_RNDV_INCOMPLETE",
];
const UNKNOWN: &str = "UNKNOWN_ERR";

impl WcStatus {
    pub const SUCCESS: Self = Self(0);
    const LOC_LEN_ERR: Self = Self(1);
    const LOC_QP_OP_ERR: Self = Self(2);
    const LOC_PROT_ERR: Self = Self(4);
    pub const FLUSHED: Self = Self(5);
    const LOC_ACCESS_ERR: Self = Self(8);
    const REM_INV_REQ_ERR: Self = Self(9);
    const REM_ACCESS_ERR: Self = Self(10);
    const REM_OP_ERR: Self = Self(11);
    pub const RETRY_EXC_ERR: Self = Self(12);
    const RNR_RETRY_EXC_ERR: Self = Self(13);
    const REM_INV_RD_REQ_ERR: Self = Self(15);
    const REM_ABORT_ERR: Self = Self(16);
    const RESP_TIMEOUT_ERR: Self = Self(20);

    /// The constant's name in verbs.h, without `IBV_WC_`.
    pub fn name(self) -> &'static str {
        NAMES.get(usize::from(self.0)).unwrap_or(&UNKNOWN)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        NAMES
            .iter()
            .chain([&UNKNOWN])
            .position(|known| known.eq_ignore_ascii_case(name))
            .map(|at| Self(at as u8))
    }

    /// Whether the cause lies at the other end, which then has the better explanation.
    pub fn is_caused_by_peer(self) -> bool {
        matches!(
            self,
            Self::FLUSHED
                | Self::REM_INV_REQ_ERR
                | Self::REM_ACCESS_ERR
                | Self::REM_OP_ERR
                | Self::REM_INV_RD_REQ_ERR
                | Self::REM_ABORT_ERR
        )
    }

    pub fn usual_causes(self) -> &'static str {
        match self {
            Self::RETRY_EXC_ERR | Self::RESP_TIMEOUT_ERR => {
                "the other end stopped acknowledging: usually it died, the link is down, the MTUs differ, \
                 or the network drops packets (check PFC and ECN, or raise --ack-timeout)"
            }
            Self::RNR_RETRY_EXC_ERR => {
                "the other end had no receive posted: usually it expects fewer messages, or is stuck"
            }
            Self::LOC_LEN_ERR => {
                "the message is longer than its buffer or the port's limit: usually the ends' sizes differ"
            }
            Self::LOC_QP_OP_ERR => {
                "on Soft-RoCE, a message longer than its buffer: the ends' sizes differ; elsewhere a driver fault"
            }
            Self::REM_INV_REQ_ERR => {
                "the other end refused the request: usually its buffer is too small, or it does not allow the operation"
            }
            Self::REM_ACCESS_ERR => {
                "the other end refused the address or key: usually it has already freed its buffers"
            }
            Self::REM_OP_ERR | Self::REM_ABORT_ERR => {
                "the other end could not complete the request: see its output and dmesg"
            }
            Self::LOC_PROT_ERR | Self::LOC_ACCESS_ERR => {
                "the NIC could not reach the buffer: usually an IOMMU or driver fault, which dmesg shows"
            }
            Self::FLUSHED => {
                "the connection had already failed: usually the other end went away, or the link did"
            }
            _ => "usually a driver, firmware or device fault: dmesg and the vendor's code say more",
        }
    }
}
