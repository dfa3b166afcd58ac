//! Many hosts, started by a launcher, which meet in a shared folder. See `docs/clusters.md`.

mod launcher;
mod liveness;
mod rank;
mod rank_run;
mod report;
mod results;
mod schedule;
mod shared_dir;
mod standouts;
mod summary;

pub use self::launcher::Launch;
pub use self::rank::{InterfaceChoice, Rank};
pub use self::results::MeshResults;
pub use self::schedule::{Schedule, Topology};
