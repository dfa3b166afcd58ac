//! Connecting without rdma_cm: a TCP connection, on which the ends choose their ports and GIDs, and the path that follows
//! from those. `docs/protocol.md` has the bytes.

mod choose;
mod dial;
mod frames;
mod listeners;
mod path;
mod ports;

use serde::{Deserialize, Serialize};

pub use self::dial::dial;
pub use self::frames::FrameStream;
pub use self::listeners::{TcpListeners, TcpRefusal, TcpRequest};
pub use self::path::{ChosenPath, QpTraffic};
pub use self::ports::{LocalPort, PortOffer};

/// The largest offer or answer.
const MAX_HANDSHAKE_BYTES: usize = 256 << 10;

/// The client's first frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// Those that it could use.
    pub ports: Vec<PortOffer>,
    /// `--peer-device`.
    pub peer_device: Option<String>,
    /// The first PSN of each of its QPs.
    pub psn: u32,
}

/// The server's first frame is this or an error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Answer {
    /// The place in the offer of the client's port, and the place of its GID among that port's.
    client: (usize, usize),
    /// With only the chosen GID.
    server: PortOffer,
    psn: u32,
}

/// PSNs have 24 bits. A random one keeps an earlier run's late packets from being taken for this run's.
fn random_psn() -> u32 {
    fastrand::u32(..1 << 24)
}

/// Reads an offer and compares it with itself, as a server would with its own ports, for fuzzing.
pub fn answer_untrusted(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Offer>(bytes).is_ok_and(|offer| {
        let end = choose::Candidates {
            ports: &offer.ports,
            address: [0; 4].into(),
        };
        choose::choose(end, end).is_ok()
    })
}
