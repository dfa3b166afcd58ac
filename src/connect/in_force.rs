//! Reads back what a connection really got: its MTU, ToS, SL and ACK timeout.

use std::time::Duration;

use crate::plan::{LinkLayer, Plan};
use crate::rdma::{CmId, Device, Qp};
use crate::trace::{HostInfo, WarningKind};

/// One of an end's data connections, once it is connected.
pub struct MadeConnection<'a> {
    pub id: &'a CmId,
    pub qp: &'a Qp,
    pub is_dialled: bool,
}

/// Whether the ToS took effect.
enum TosOutcome {
    Applied,
    Ignored(&'static str),
    Unknown,
}

impl MadeConnection<'_> {
    /// Fills in `end`, and warns of each of the plan's settings that did not take effect.
    pub fn describe_in(
        &self,
        end: &mut HostInfo,
        device: &Device,
        plan: &Plan,
    ) -> Vec<WarningKind> {
        let mut warnings = Vec::new();
        if let Some(path) = self.id.path() {
            end.sl = Some(path.sl);
            end.tos = (end.link_layer() == Some(LinkLayer::Roce)).then_some(path.traffic_class);
            if self.is_dialled && plan.transport.is_datagram() && plan.size > path.mtu {
                warnings.push(WarningKind::DatagramsExceedPathMtu {
                    size: plan.size,
                    mtu: path.mtu,
                });
            }
            end.mtu = end.mtu.min(path.mtu);
        }
        if let Some(tos) = plan.tos {
            match self.tos_outcome(end, device, tos, plan.timeout()) {
                TosOutcome::Applied => (end.tos, end.tos_applied) = (Some(tos), Some(true)),
                TosOutcome::Ignored(reason) => {
                    end.tos_applied = Some(false);
                    warnings.push(WarningKind::TosNotApplied { tos, reason });
                }
                TosOutcome::Unknown => {}
            }
        }
        warnings.extend(describe_ack_timeout(end, self.qp, self.is_dialled, plan));
        warnings
    }

    fn tos_outcome(
        &self,
        end: &HostInfo,
        device: &Device,
        tos: u8,
        timeout: Duration,
    ) -> TosOutcome {
        let is_ipv6 = self
            .id
            .local_address()
            .is_some_and(|local| local.ip().to_canonical().is_ipv6());
        match end.link_layer() {
            Some(LinkLayer::Roce) => match end.tos {
                Some(in_path) if in_path == tos => TosOutcome::Applied,
                Some(_) => TosOutcome::Ignored("rdma_cm gave the path another traffic class"),
                None => TosOutcome::Unknown,
            },
            Some(LinkLayer::Iwarp) if device.iwarp_applies_tos() == Some(false) => {
                TosOutcome::Ignored("this iWARP driver ignores it")
            }
            // The accepting end follows the request: on InfiniBand its SL, and on iWARP the ToS of its SYN.
            _ if !self.is_dialled => TosOutcome::Unknown,
            Some(LinkLayer::Iwarp) if device.iwarp_applies_tos() == Some(true) => {
                TosOutcome::Applied
            }
            Some(LinkLayer::InfiniBand) if is_ipv6 => TosOutcome::Ignored(
                "on InfiniBand, the kernel passes it to the subnet manager only with IPv4 addresses",
            ),
            Some(LinkLayer::InfiniBand) if self.id.has_path_from_ibacm(timeout) => {
                TosOutcome::Ignored("the path came from ibacm, which librdmacm does not give it to")
            }
            Some(LinkLayer::InfiniBand) => TosOutcome::Applied,
            Some(LinkLayer::Iwarp) | None => TosOutcome::Unknown,
        }
    }
}

/// Fills in the ACK timeout that a data QP reports, and warns if it is not the plan's.
pub(super) fn describe_ack_timeout(
    end: &mut HostInfo,
    qp: &Qp,
    is_dialled: bool,
    plan: &Plan,
) -> Option<WarningKind> {
    // The QPs of UD and iWARP have no ACK timeout, nor do those that only receive.
    let only_receives = !is_dialled && plan.has_unidirectional_qps();
    if only_receives || plan.transport.is_datagram() || end.link_layer() == Some(LinkLayer::Iwarp) {
        return None;
    }
    let reported = qp.ack_timeout()?;
    // 0 means no timeout, but it is also what irdma reports, which neither sets nor reads one.
    end.ack_timeout = Some(reported).filter(|_| reported > 0 || plan.ack_timeout == Some(0));
    end.ack_timeout_applied = plan.ack_timeout.map(|asked| asked == reported);
    Some(WarningKind::AckTimeoutNotApplied {
        asked: plan.ack_timeout.filter(|&asked| asked != reported)?,
        device: end.device.clone(),
        in_force: end.ack_timeout,
    })
}
