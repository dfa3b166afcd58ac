//! The transports and their properties.

use crate::choice::choice;

/// The routing header that precedes every datagram in its receive buffer.
pub const GRH_BYTES: u32 = 40;

choice! {
    Transport {
        Rc = "rc",
        Ud = "ud",
        Xrc = "xrc",
    }
}

/// What differs between transports. Other modules test these properties instead of comparing a
/// transport with a variant.
#[derive(Clone, Copy, Debug)]
pub struct TransportProperties {
    /// Every message arrives once and in order, or the QP fails. Otherwise each carries its number as immediate data.
    pub is_reliable: bool,
    /// It carries only sends that fit the MTU, each addressed with an address handle.
    pub is_datagram: bool,
    /// One QP carries both directions. Otherwise each sending end dials a QP of its own.
    pub is_bidirectional: bool,
    /// Each connection receives on an SRQ of its own, in an XRC domain.
    pub uses_xrc_domain: bool,
    /// The bytes that precede the payload in a receive buffer.
    pub recv_header_bytes: u32,
}

impl Transport {
    pub const fn properties(self) -> TransportProperties {
        match self {
            Self::Rc => TransportProperties {
                is_reliable: true,
                is_datagram: false,
                is_bidirectional: true,
                uses_xrc_domain: false,
                recv_header_bytes: 0,
            },
            Self::Ud => TransportProperties {
                is_reliable: false,
                is_datagram: true,
                is_bidirectional: false,
                uses_xrc_domain: false,
                recv_header_bytes: GRH_BYTES,
            },
            Self::Xrc => TransportProperties {
                is_reliable: true,
                is_datagram: false,
                is_bidirectional: false,
                uses_xrc_domain: true,
                recv_header_bytes: 0,
            },
        }
    }

    /// Whether a message can be lost, repeated or reordered without an error.
    pub const fn can_lose(self) -> bool {
        !self.properties().is_reliable
    }

    pub const fn is_datagram(self) -> bool {
        self.properties().is_datagram
    }
}
