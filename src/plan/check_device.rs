//! Refuses plans that a device lacks the features or the room for, with the nearest one that it can run.

use super::check::require;
use super::op::OpProperties;
use super::{CqSharing, DeviceCaps, Pattern, Plan, Verb};
use crate::error::{Error, Result};
use crate::units::format_size;

impl Plan {
    /// Checks the plan against a device's features and limits.
    pub fn check_device(&self, device: &DeviceCaps) -> Result<()> {
        let name = &device.name;
        if let Some(mtu) = self.mtu {
            require(mtu <= device.mtu, || {
                let active = device.mtu;
                Error::unsupported(format!(
                    "--mtu {mtu} exceeds {name}'s active MTU of {active}"
                ))
                .help(format!(
                    "use --mtu {active} or less, or raise the port's MTU"
                ))
            })?;
        }
        let needs = |wanted: bool, offered: bool, feature: &str, remedy: &str| {
            require(!wanted || offered, || {
                Error::unsupported(format!("{name} has no {feature}")).help(remedy)
            })
        };
        needs(
            self.transport.is_datagram(),
            device.ud,
            "UD transport",
            "use --transport rc",
        )?;
        needs(
            self.transport.properties().uses_xrc_domain,
            device.xrc,
            "XRC transport",
            "use --transport rc --srq",
        )?;
        needs(
            self.op.is_tagged(),
            device.max_tags > 0,
            "tag matching",
            "use --op send",
        )?;
        needs(
            self.op.is_atomic(),
            device.atomics,
            "atomic operations",
            "use --op read",
        )?;
        let OpProperties {
            verb,
            has_immediate,
            ..
        } = self.op.properties();
        needs(
            has_immediate && verb == Verb::Send,
            device.send_immediate,
            "immediate data",
            "use --op send",
        )?;
        needs(
            has_immediate && verb == Verb::Write,
            device.write_immediate,
            "immediate data",
            "use --op write",
        )?;
        needs(
            self.op.fetches(),
            device.max_outstanding_reads > 0,
            "RDMA reads",
            "use --op write",
        )?;
        needs(
            self.srq,
            device.max_srq_wr > 0,
            "shared receive queues",
            "leave out --srq",
        )?;
        needs(
            self.ack_timeout.is_some(),
            !device.iwarp,
            "ACK timeout, because it is an iWARP device",
            "leave out --ack-timeout",
        )?;

        let at_most = |flag: &str, value: u32, max: u32, reason: String| {
            if value <= max {
                return Ok(());
            }
            let help = if max > 0 {
                format!("use {flag} {max} or less")
            } else if matches!(flag, "--inline" | "--comp-vector") {
                format!("use {flag} 0")
            } else {
                "use fewer --connections, more --threads, or --cq per-connection".to_owned()
            };
            let message = format!("{flag} {value} is beyond {name}'s limit of {max}: {reason}");
            Err(Error::unsupported(message).help(help))
        };
        let header = self.wire_size() - self.size;
        if self.transport.is_datagram() {
            at_most(
                "--size",
                self.size,
                device.mtu,
                format!("a datagram must fit the MTU of {}", device.mtu),
            )?;
        }
        if device.max_message > 0 {
            let largest = format_size(device.max_message.into());
            at_most(
                "--size",
                self.size,
                device.max_message.saturating_sub(header),
                format!("its largest message is {largest}"),
            )?;
        }
        let qps_per_connection = if self.has_unidirectional_qps() && self.pattern != Pattern::Stream
        {
            2
        } else {
            1
        };
        let max_connections = device.max_qp.saturating_sub(self.threads + 1) / qps_per_connection;
        at_most(
            "--connections",
            self.connections,
            max_connections,
            format!("it has {} QPs", device.max_qp),
        )?;
        let queues = format!(
            "its queues hold {} WRs and its CQs hold {} CQEs{}",
            if self.uses_shared_queues() {
                device.max_srq_wr
            } else {
                device.max_qp_wr
            },
            device.max_cqe,
            match self.cq {
                CqSharing::Shared => format!(" for {} connections", self.connections_per_cq()),
                CqSharing::PerConnection => String::new(),
            }
        );
        // The send queue's own limit is found by trying it, when each end prepares.
        if self.max_depth_of_cq(device) < self.depth_within(device.max_qp_wr) {
            at_most(
                "--depth",
                self.depth,
                self.max_depth_of_cq(device),
                queues.clone(),
            )?;
        }
        if self.consumes_receives() {
            at_most(
                "--rx-depth",
                self.rx_depth,
                self.max_rx_depth(device),
                queues,
            )?;
        }
        at_most(
            "--inline",
            self.inline,
            device.max_inline,
            "it cannot send more bytes inline".to_owned(),
        )?;
        at_most(
            "--tags",
            self.tags.unwrap_or(0),
            device.max_tags,
            "its tag list holds no more".to_owned(),
        )?;
        let vectors = format!(
            "it has {} completion vectors, numbered from 0",
            device.comp_vectors
        );
        at_most(
            "--comp-vector",
            self.comp_vector.unwrap_or(0),
            device.comp_vectors.saturating_sub(1),
            vectors,
        )?;
        let reads = self.outstanding_reads.unwrap_or(0).into();
        at_most(
            "outstanding reads",
            reads,
            device.max_outstanding_reads.into(),
            "that is the most for one QP".to_owned(),
        )
    }

    fn uses_shared_queues(&self) -> bool {
        self.srq || self.transport.properties().uses_xrc_domain || self.op.is_tagged()
    }

    fn max_depth_of_cq(&self, device: &DeviceCaps) -> u32 {
        self.depth_within(device.max_cqe / self.connections_per_cq())
    }

    pub(super) fn max_depth(&self, device: &DeviceCaps) -> u32 {
        self.depth_within(device.max_qp_wr)
            .min(self.max_depth_of_cq(device))
    }

    pub(super) fn max_rx_depth(&self, device: &DeviceCaps) -> u32 {
        let in_queue = if self.srq {
            device.max_srq_wr / self.connections_per_thread()
        } else if self.uses_shared_queues() {
            device.max_srq_wr.saturating_sub(self.spare_receives())
        } else {
            device.max_qp_wr
        };
        let in_cq =
            (device.max_cqe / self.connections_per_cq()).saturating_sub(self.tag_completions());
        in_queue.min(in_cq)
    }

    /// The CQEs that tag matching adds to a receive CQ: for each tag, two for its message and one
    /// for adding it, and one more for a sync.
    pub fn tag_completions(&self) -> u32 {
        self.tags.map_or(0, |tags| 3 * tags + 1)
    }
}
