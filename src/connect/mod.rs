//! Making connections with rdma_cm, for the native run and for ucmatose's protocol alike.

mod dial;
mod private_data;
mod routes;

pub use self::dial::{Dialer, Route, Step};
pub use self::private_data::{PrivateData, Purpose, decode_rejection, encode_rejection};
pub use self::routes::{LocalChoice, RouteOutcome, keep_trying, routes};
