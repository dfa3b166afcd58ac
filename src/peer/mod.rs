//! The client, the server, and the control protocol between them. `docs/protocol.md` describes it.

mod arrivals;
mod client;
mod control;
mod describe;
mod dial;
mod fetch_space;
mod greeting;
mod guest;
mod limits;
mod mtu;
mod path_check;
mod probe;
pub mod protocol;
mod pulse;
mod reach;
mod server;
mod session;
mod storage;
pub mod survey;
mod transfer;
mod wiring;

pub use self::client::{Client, Destination, Observer};
pub use self::describe::{HostSettings, describe, host_name, polling_concerns};
pub use self::dial::{Dialer, Route, Step};
pub use self::greeting::{Greeting, encode_rejection};
pub use self::limits::Limits;
pub use self::reach::{LocalChoice, RouteOutcome, keep_trying, routes};
pub use self::server::{Served, Server, ServerSettings};
