//! The client, the server, and the control protocol between them. `docs/protocol.md` describes it.

mod arrivals;
mod client;
mod control;
mod control_connector;
mod data_connector;
mod fetch_space;
mod host_settings;
mod limits;
mod mtu;
mod path_check;
pub mod protocol;
mod server;
mod server_run;
mod session;
mod storage;
mod survey;
mod transfer;
mod window;

pub use self::client::{Client, Destination, LiveCount, LiveStep, Observer, WatchWindow};
pub use self::data_connector::{ConnectedQp, QpAddress};
pub use self::host_settings::HostSettings;
pub use self::limits::Limits;
pub use self::server::{NoteHandler, Served, Server, ServerSettings};
pub use self::survey::survey_host;
pub use crate::os::host_name;
