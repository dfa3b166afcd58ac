//! Making connections: with rdma_cm, for the native run and for ucmatose's protocol alike, and in `tcp/` without it.

mod cm_listeners;
mod describe;
mod dial;
mod in_force;
mod listen;
mod local_choice;
mod private_data;
mod routes;
pub mod tcp;
pub mod udp_port;

pub use self::cm_listeners::CmListeners;
pub use self::describe::describe;
pub use self::dial::{DialOutcome, DialRequest, Dialer, Route};
pub use self::in_force::MadeConnection;
pub use self::listen::{Listening, listen, wildcard_addresses};
pub use self::local_choice::LocalChoice;
pub use self::private_data::{
    ForeignPeer, PrivateData, Purpose, decode_rejection, encode_rejection,
};
pub use self::routes::{RouteOutcome, connect_with_retries, routes};
