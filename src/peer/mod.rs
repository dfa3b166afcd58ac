//! The client, the server, and the control protocol between them. `docs/protocol.md` describes it.

mod arrivals;
mod client;
mod control;
mod describe;

mod fetch_space;

mod control_connector;
mod data_connector;
mod limits;
mod mtu;
mod path_check;
mod probe;
pub mod protocol;
mod server;
mod server_run;
mod session;
mod storage;
mod survey;
mod transfer;
mod watchdog;

pub use self::client::{Client, Destination, Observer};
pub use self::describe::{HostSettings, describe, host_name};
pub use self::limits::Limits;
pub use self::server::{Served, Server, ServerSettings};
pub use self::survey::survey_host;
