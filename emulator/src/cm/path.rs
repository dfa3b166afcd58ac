//! Path records: what the kernel, or on InfiniBand the subnet manager, makes of an id's options.

use super::id::Id;
use crate::profile::Network;
use crate::settings::SETTINGS;
use crate::sys::*;

/// The path that an id resolves. iWARP has none.
pub fn resolve(id: Id) -> Option<ibv_sa_path_rec> {
    let tos = id.tos.get();
    let (traffic_class, sl) = match SETTINGS.profile.network {
        Network::Iwarp => return None,
        Network::Roce => (tos, 0),
        // The kernel asks for the ToS as a QoS class, but only with IPv4, and ibacm never does.
        // This subnet manager maps its top bits to the SL.
        Network::InfiniBand if id.local.get()?.is_ipv4() && !SETTINGS.has_ibacm => (0, tos >> 5),
        Network::InfiniBand => (0, 0),
    };
    let port_mtu = SETTINGS.profile.mtu() as u8;
    // RoCE v2 is the default, for which the kernel hashes the two ports and takes the route's hop limit.
    let (flow_label, hop_limit) = match SETTINGS.profile.network {
        Network::Roce => {
            let [from, to] = [id.local.get()?, id.remote.get()?].map(|it| u32::from(it.port()));
            ((from * 31 + to) & 0xf_ffff, 64)
        }
        _ => (0, 0),
    };
    Some(ibv_sa_path_rec {
        traffic_class,
        sl,
        flow_label: flow_label.to_be(),
        hop_limit,
        mtu: SETTINGS.path_mtu.map_or(port_mtu, |mtu| mtu.min(port_mtu)),
        ..Default::default()
    })
}

/// A path, as a connection request carries it in its `status`.
pub fn encode(path: Option<ibv_sa_path_rec>) -> i32 {
    path.map_or(0, |path| {
        i32::from_le_bytes([path.mtu, path.traffic_class, path.sl, 0])
    })
}

pub fn decode(status: i32) -> Option<ibv_sa_path_rec> {
    let [mtu, traffic_class, sl, _] = status.to_le_bytes();
    (mtu != 0).then(|| ibv_sa_path_rec {
        traffic_class,
        sl,
        mtu,
        ..Default::default()
    })
}

impl Id {
    pub fn set_path(self, path: Option<ibv_sa_path_rec>) {
        self.path.set(path.unwrap_or_default());
        if path.is_some() {
            // SAFETY: no reference into the struct exists, and the record lives as long as the id, which never moves.
            unsafe {
                (*self.raw.as_ptr()).route.path_rec = self.path.as_ptr();
                (*self.raw.as_ptr()).route.num_paths = 1;
            }
        }
    }

    pub fn resolved_path(self) -> Option<ibv_sa_path_rec> {
        Some(self.path.get()).filter(|path| path.mtu != 0)
    }
}
