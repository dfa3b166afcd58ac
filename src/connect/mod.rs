//! Making connections with rdma_cm, for the native run and for ucmatose's protocol alike.

mod describe;
mod dial;
mod in_force;
mod listen;
mod private_data;
mod routes;

pub use self::describe::describe;
pub use self::dial::{DialOutcome, DialRequest, Dialer, Route};
pub use self::in_force::MadeConnection;
pub use self::listen::{listen, wildcard_addresses};
pub use self::private_data::{PrivateData, Purpose, decode_rejection, encode_rejection};
pub use self::routes::{LocalChoice, RouteOutcome, connect_with_retries, routes};
