//! Many hosts, started by a launcher, which meet in a shared folder. See `docs/clusters.md`.

mod causes;
mod interface;
mod launcher;
mod liveness;
mod rails;
mod rank;
mod rank_run;
mod report;
mod resources;
mod results;
mod schedule;
mod shared_dir;
mod standouts;
mod summary;
mod warnings;

pub use self::interface::InterfaceChoice;
pub use self::launcher::Launch;
pub use self::rank::Rank;
pub use self::results::MeshResults;
pub use self::schedule::{Schedule, Topology};
