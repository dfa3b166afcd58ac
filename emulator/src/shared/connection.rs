//! The attributes that `ibv_modify_qp` gave a QP, which a sender compares with its own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use crate::fabric::address::{AddressVector, Grh};
use crate::settings::SETTINGS;
use crate::sys::*;

/// The QP's owner writes these before it publishes the state in which they count.
#[repr(C)]
pub struct Connection {
    pub dest_qp_num: AtomicU32,
    pub rq_psn: AtomicU32,
    pub pkey: AtomicU16,
    pub path_mtu: AtomicU8,
    pub min_rnr_timer: AtomicU8,
    pub max_dest_rd_atomic: AtomicU8,
    has_grh: AtomicU8,
    gid_type: AtomicU8,
    hop_limit: AtomicU8,
    node: AtomicU16,
    sgid: [AtomicU16; 8],
    dgid: [AtomicU16; 8],
}

impl Connection {
    pub fn publish(&self, attr: &ibv_qp_attr, av: &AddressVector) {
        self.dest_qp_num.store(attr.dest_qp_num, Relaxed);
        self.rq_psn.store(attr.rq_psn, Relaxed);
        self.pkey
            .store(SETTINGS.pkeys[usize::from(attr.pkey_index)], Relaxed);
        self.path_mtu.store(attr.path_mtu as u8, Relaxed);
        self.min_rnr_timer.store(attr.min_rnr_timer, Relaxed);
        self.max_dest_rd_atomic
            .store(attr.max_dest_rd_atomic, Relaxed);
        self.node.store(av.node, Relaxed);
        self.has_grh.store(av.grh.is_some().into(), Relaxed);
        if let Some(grh) = av.grh {
            self.gid_type.store(grh.gid_type as u8, Relaxed);
            self.hop_limit.store(grh.hop_limit, Relaxed);
            for (words, gid) in [(&self.sgid, grh.sgid), (&self.dgid, grh.dgid)] {
                for (word, segment) in words.iter().zip(gid.segments()) {
                    word.store(segment, Relaxed);
                }
            }
        }
    }

    /// The parts of the QP's address vector that decide where its ACKs go.
    pub fn return_path(&self) -> AddressVector {
        let gid = |words: &[AtomicU16; 8]| words.each_ref().map(|word| word.load(Relaxed)).into();
        AddressVector {
            node: self.node.load(Relaxed),
            sl: 0,
            grh: (self.has_grh.load(Relaxed) != 0).then(|| Grh {
                sgid: gid(&self.sgid),
                dgid: gid(&self.dgid),
                gid_type: self.gid_type.load(Relaxed).into(),
                flow_label: 0,
                traffic_class: 0,
                hop_limit: self.hop_limit.load(Relaxed),
            }),
        }
    }
}
