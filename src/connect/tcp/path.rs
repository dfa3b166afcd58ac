//! The path between the two chosen ports, for each of a run's QPs.

use std::io;
use std::net::IpAddr;

use super::ports::{LocalPort, PortOffer};
use crate::connect::describe::describe_port;
use crate::connect::dial::help_between;
use crate::connect::in_force::describe_ack_timeout;
use crate::error::{Error, Result};
use crate::plan::{LinkLayer, Plan};
use crate::rdma::{Gid, HandPath, Qp, QpPort, rdma_failure};
use crate::trace::{HostInfo, WarningKind};

const PSN_MASK: u32 = 0xff_ffff;

/// What differs between a run's QPs.
#[derive(Clone, Copy)]
pub struct QpTraffic {
    pub tos: u8,
    pub ack_timeout: u8,
    pub outstanding_reads: u8,
    pub flow_label: u32,
}

/// Both ends' ports, each with exactly one GID.
#[derive(Clone)]
pub struct ChosenPath {
    pub local: LocalPort,
    pub(super) remote: PortOffer,
    /// This end's address in the TCP connection.
    pub(super) address: IpAddr,
    pub(super) psn: u32,
    pub(super) remote_psn: u32,
    /// See [`faster_port`].
    pub(super) faster: Option<String>,
}

/// The name of a port that the client offered in vain, though it is faster than the chosen one.
pub(super) fn faster_port(offered: &[PortOffer], chosen: &PortOffer) -> Option<String> {
    let speed = chosen.bits_per_second?;
    let faster = offered.iter().find(|it| it.bits_per_second > Some(speed))?;
    Some(format!("{}:{}", faster.device, faster.port))
}

/// The LID that leads to `remote`. Across InfiniBand routers that is its floating LID, which its subnet manager puts in
/// the GID's prefix, above the 16 bits that number the subnet.
fn destination_lid(local: &Gid, remote: &Gid, remote_lid: u16) -> u16 {
    let ([.., our_subnet, _, _, _, _], [_, _, floating, their_subnet, ..]) =
        (local.value.segments(), remote.value.segments());
    if our_subnet != their_subnet && floating != 0 {
        floating
    } else {
        remote_lid
    }
}

impl ChosenPath {
    pub fn gid(&self) -> &Gid {
        &self.local.offer.gids[0]
    }

    fn remote_gid(&self) -> &Gid {
        &self.remote.gids[0]
    }

    fn is_roce(&self) -> bool {
        self.local.offer.link == LinkLayer::Roce
    }

    pub fn qp_port(&self) -> QpPort {
        QpPort {
            port: self.local.offer.port,
            pkey_index: self.local.pkey_index,
        }
    }

    /// Both ends reach the same answer, as they must for the MTU.
    fn has_grh(&self, plan: &Plan) -> bool {
        let prefix = |gid: &Gid| gid.value.to_bits() >> 64;
        self.is_roce()
            || self.local.offer.wants_grh
            || self.remote.wants_grh
            || plan.flow_label.is_some()
            || prefix(self.gid()) != prefix(self.remote_gid())
    }

    fn mtu(&self, plan: &Plan) -> u32 {
        let ports = self.local.offer.mtu.min(self.remote.mtu);
        plan.mtu.unwrap_or(ports).clamp(256, 4096)
    }

    pub fn for_qp(&self, plan: &Plan, traffic: QpTraffic) -> HandPath {
        HandPath {
            port: self.local.offer.port,
            dlid: if self.is_roce() {
                0
            } else {
                destination_lid(self.gid(), self.remote_gid(), self.remote.lid)
            },
            sl: plan.sl.unwrap_or(0),
            is_global: self.has_grh(plan),
            sgid_index: self.gid().index,
            dgid: self.remote_gid().value,
            traffic_class: traffic.tos,
            flow_label: traffic.flow_label,
            mtu: self.mtu(plan),
            ack_timeout: traffic.ack_timeout,
            outstanding_reads: traffic.outstanding_reads,
            send_psn: self.psn & PSN_MASK,
            receive_psn: self.remote_psn & PSN_MASK,
        }
    }

    /// This end, before there is a plan.
    pub fn describe(&self) -> Result<HostInfo> {
        let offer = &self.local.offer;
        Ok(HostInfo {
            address: self.address.to_string(),
            gid: self.gid().value.to_string(),
            gid_index: Some(self.gid().index.into()),
            gid_type: Some(self.gid().gid_type.to_string()),
            lid: (!self.is_roce()).then_some(offer.lid),
            pkey: offer.pkey,
            ..describe_port(&self.local.device, offer.port)?
        })
    }

    /// Fills in what a connected data QP got, and warns of each of the plan's settings that did not take effect.
    pub fn describe_in(
        &self,
        end: &mut HostInfo,
        qp: &Qp,
        is_sender: bool,
        plan: &Plan,
    ) -> Vec<WarningKind> {
        let has_grh = self.has_grh(plan);
        end.mtu = self.mtu(plan);
        end.sl = Some(plan.sl.unwrap_or(0));
        let has_one_label = plan.udp_port.or(plan.common_udp_port).is_none();
        end.flow_label = (has_grh && has_one_label).then(|| plan.flow_label.unwrap_or(0));
        let asked = plan.tos.unwrap_or(0);
        // The two lowest bits are ECN's, which the NIC sets.
        let forced = (qp.traffic_class_to(self.remote_gid().value))
            .filter(|in_force| has_grh && in_force >> 2 != asked >> 2);
        end.tos = has_grh.then(|| forced.unwrap_or(asked));
        let why_lost = match forced {
            _ if !has_grh => Some(
                "InfiniBand packets without a GRH have no traffic class: --sl chooses their lane",
            ),
            Some(_) => Some("the driver gave the QP another traffic class"),
            None => None,
        };
        end.tos_applied = plan.tos.map(|_| why_lost.is_none());
        let lost_tos = (plan.tos.zip(why_lost))
            .map(|(tos, reason)| WarningKind::TosNotApplied { tos, reason });
        let slower = self.faster.clone().map(|faster| WarningKind::SlowerPort {
            chosen: format!("{}:{}", self.local.offer.device, self.local.offer.port),
            faster,
        });
        (lost_tos.into_iter().chain(slower))
            .chain(describe_ack_timeout(end, qp, is_sender, plan))
            .collect()
    }

    fn between(&self) -> String {
        format!("from {} to {}", self.local.offer, self.remote)
    }

    fn remedy(&self) -> String {
        let choose = "choose other ports with --device and --peer-device";
        if !self.is_roce() {
            return format!(
                "check that both ports are on one fabric, and that it routes this --sl; or {choose}"
            );
        }
        let (from, to) = (self.gid().address(), self.remote_gid().address());
        let usual = format!(
            "check that `ping -I {from} {to}` works, and that UDP port 4791 is open; or {choose}, \
             or other GIDs with each end's --gid-index"
        );
        help_between(from, to, &usual)
    }

    /// The error for a QP that could not be connected.
    pub fn refusal(&self, error: &io::Error) -> Error {
        match error.raw_os_error() {
            Some(
                libc::ETIMEDOUT
                | libc::ENETUNREACH
                | libc::EHOSTUNREACH
                | libc::ENODATA
                | libc::ENXIO,
            ) => Error::failed(format!("there is no RDMA path {}: {error}", self.between()))
                .help(self.remedy()),
            Some(libc::EINVAL) => Error::failed(format!(
                "the device refuses the path {}: {error}",
                self.between()
            ))
            .help(format!(
                "check --sl, --mtu and --tos, and see dmesg; or {}",
                self.remedy()
            )),
            _ => rdma_failure(format_args!("connect a QP {}", self.between()), error),
        }
    }

    /// The error for a first packet that was never acknowledged.
    pub fn silence(&self) -> Error {
        Error::failed(format!(
            "TCP reaches the server, but RDMA packets do not pass {}",
            self.between()
        ))
        .help(self.remedy())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::GidType;

    #[test]
    fn only_a_port_that_is_known_to_be_faster_is_named() {
        let port = |device: &str, bits_per_second| PortOffer {
            device: device.to_owned(),
            port: 1,
            link: LinkLayer::Roce,
            bits_per_second,
            mtu: 1024,
            lid: 0,
            wants_grh: false,
            pkey: None,
            gids: Vec::new(),
        };
        let offered = [port("a", Some(400)), port("b", Some(25)), port("c", None)];
        let named = offered.each_ref().map(|it| faster_port(&offered, it));
        assert_eq!(named, [None, Some("a:1".to_owned()), None]);
    }

    #[test]
    fn only_a_port_in_another_subnet_is_reached_by_its_floating_lid() {
        let lid = |local: &str, remote: &str| {
            let [local, remote] = [local, remote].map(|value| Gid {
                index: 0,
                value: value.parse().unwrap(),
                gid_type: GidType::InfiniBand,
                prefix_length: Some(64),
            });
            destination_lid(&local, &remote, 7)
        };
        assert_eq!(lid("fe80::1", "fe80::2"), 7);
        assert_eq!(lid("fec0:0:a001:1::1", "fec0:0:a002:1::2"), 7);
        assert_eq!(lid("fec0:0:a001:1::1", "fec0:0:a002:2::2"), 0xa002);
        assert_eq!(lid("fec0:0:0:1::1", "fec0:0:0:2::2"), 7);
    }
}
