//! What a vendor's devices do that no attribute or trial shows.

use super::Device;

/// By `vendor_id`, which is a PCI vendor or an IEEE OUI as each driver chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DeviceVendor {
    /// erdma.
    Alibaba,
    /// bnxt_re.
    Broadcom,
    /// hns.
    Huawei,
    /// irdma.
    Intel,
    /// mlx4 and mlx5.
    Mellanox,
    Other,
}

/// What hns holds in a WQE itself. More inline data goes in the room of the QP's SGEs.
const HNS_WQE_INLINE_BYTES: u32 = 32;
const HNS_SGE_BYTES: u32 = 16;

impl Device {
    pub(super) fn vendor(&self) -> DeviceVendor {
        match self.attributes.orig_attr.vendor_id {
            0x1ded => DeviceVendor::Alibaba,
            0x14e4 => DeviceVendor::Broadcom,
            0x19e5 => DeviceVendor::Huawei,
            0x8086 => DeviceVendor::Intel,
            0x02c9 | 0x15b3 => DeviceVendor::Mellanox,
            _ => DeviceVendor::Other,
        }
    }

    /// The most inline data to use unasked, where that is less than the device grants. It is perftest's figure.
    pub fn preferred_inline(&self) -> Option<u32> {
        (self.vendor() == DeviceVendor::Huawei).then_some(HNS_WQE_INLINE_BYTES)
    }

    /// The SGEs that a send queue needs for this much inline data. hns in rdma-core 32 to 45 grants the inline size, and
    /// then refuses a post that the SGEs have no room for.
    pub(super) fn send_sges_for(&self, inline: u32) -> u32 {
        if self.vendor() != DeviceVendor::Huawei || inline <= HNS_WQE_INLINE_BYTES {
            return 1;
        }
        let max_sge = self.attributes.orig_attr.max_sge.max(1) as u32;
        inline.div_ceil(HNS_SGE_BYTES).min(max_sge)
    }

    /// Whether `ibv_wr_*` can be trusted, if the provider has it. bnxt_re's fills in the header of only a batch's last WQE, and
    /// hns's gives a WQE the wrong owner bit when the queue wraps, in rdma-core 40 to 51. perftest uses neither.
    pub(super) fn has_sound_builders(&self) -> bool {
        !matches!(self.vendor(), DeviceVendor::Broadcom | DeviceVendor::Huawei)
    }

    /// Whether the driver derives RoCE v2's UDP source port from the flow label, as the kernel's helpers do. bnxt_re and
    /// mlx4 have hashes of their own.
    pub fn has_known_udp_ports(&self) -> bool {
        const CONNECTX_3: std::ops::RangeInclusive<u32> = 0x1003..=0x1007;
        match self.vendor() {
            DeviceVendor::Broadcom => false,
            DeviceVendor::Mellanox => {
                !CONNECTX_3.contains(&self.attributes.orig_attr.vendor_part_id)
            }
            _ => true,
        }
    }

    /// Only posting a WR would test for immediate data. iWARP's base protocol has none, and some vendors add it.
    pub(super) fn has_send_immediate(&self) -> bool {
        !self.is_iwarp() || self.vendor() == DeviceVendor::Alibaba
    }

    pub(super) fn has_write_immediate(&self) -> bool {
        self.has_send_immediate() || self.vendor() == DeviceVendor::Intel
    }

    /// Whether queues and CQs are known to count as locked memory. They do not where the kernel allocates them, as for
    /// Soft-RoCE.
    pub fn locks_queues(&self) -> bool {
        self.vendor() != DeviceVendor::Other
    }
}
