//! RoCE ports whose MTUs differ.
//!
//! rdma_cm gives a RoCE connection the MTU of the end that dials, and the other end adopts it unchecked. If that end's
//! port has a smaller one, every packet above it is dropped, in both directions.

use crate::engine::max_credit_message_bytes;
use crate::error::{Error, Result};
use crate::plan::{Plan, Side};
use crate::trace::WarningKind;

/// Both ends' MTUs, which are not the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MtuMismatch {
    client: u32,
    server: u32,
}

impl MtuMismatch {
    pub fn between(client: u32, server: u32) -> Option<Self> {
        (client != server && client > 0 && server > 0).then_some(Self { client, server })
    }

    /// The largest packet that the control connection can carry, if it would send larger ones.
    pub fn control_limit(self) -> Option<u32> {
        (self.client > self.server).then_some(self.server)
    }

    /// Refuses a plan that would make a connection send a packet above the smaller MTU.
    pub fn check(self, plan: &Plan) -> Result<()> {
        let smaller = self.client.min(self.server);
        let server_dials = plan.has_unidirectional_qps() && plan.sends(Side::Server);
        let has_messages = plan.count != Some(0) || plan.warmup > 0;
        // A datagram must fit both ports, whoever dials.
        let uses_larger_mtu =
            self.client > self.server || server_dials || plan.transport.is_datagram();
        if has_messages && uses_larger_mtu && plan.wire_size() > smaller {
            let max_size = smaller.saturating_sub(plan.wire_size() - plan.size);
            return Err(self.error(
                &format!("messages of {} bytes", plan.size),
                &format!("use --size {max_size} or less"),
            ));
        }
        if self.control_limit().is_some()
            && max_credit_message_bytes(plan.connections_per_thread()) > smaller
        {
            return Err(self.error("the credits of so many connections", "use more --threads"));
        }
        Ok(())
    }

    /// For a server of release 0.1.0, which sends its records in large frames whatever the MTUs are.
    pub fn records_error(self) -> Error {
        self.error("the server's records", "upgrade cqtrace on the server")
    }

    /// `what` would not get through.
    fn error(self, what: &str, alternative: &str) -> Error {
        let Self { client, server } = self;
        let (side, larger) = if client < server {
            (Side::Client, server)
        } else {
            (Side::Server, client)
        };
        let message = format!(
            "the client's RoCE MTU is {client} and the server's is {server}, so {what} would go in packets that the {side} drops"
        );
        // RoCE's headers take up to 96 bytes of the interface's MTU.
        let interface_mtu = larger + 104;
        Error::unsupported(message).help(format!(
            "give both interfaces the same MTU, as with `ip link set DEV mtu {interface_mtu}` on the {side}, or {alternative}"
        ))
    }

    pub fn warning(self) -> WarningKind {
        WarningKind::MtuMismatch {
            client: self.client,
            server: self.server,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Transport;
    use crate::plan::{Op, Pattern};

    fn is_refused(client: u32, server: u32, plan: &Plan) -> bool {
        MtuMismatch::between(client, server)
            .unwrap()
            .check(plan)
            .is_err()
    }

    #[test]
    fn only_connections_that_the_larger_end_dials_are_limited() {
        let large = Plan {
            count: Some(1),
            size: 1025,
            ..Plan::default()
        };
        let xrc = Plan {
            transport: Transport::Xrc,
            ..large.clone()
        };
        // Whether it is refused with the smaller MTU at the server, and with it at the client.
        for (plan, expected) in [
            (
                Plan {
                    size: 1024,
                    ..large.clone()
                },
                [false, false],
            ),
            (
                Plan {
                    count: Some(0),
                    ..large.clone()
                },
                [false, false],
            ),
            (large.clone(), [true, false]),
            (
                Plan {
                    op: Op::Read,
                    ..large.clone()
                },
                [true, false],
            ),
            (
                Plan {
                    pattern: Pattern::Stream,
                    ..xrc.clone()
                },
                [true, false],
            ),
            (xrc, [true, true]),
            (
                Plan {
                    op: Op::Tagged,
                    size: 1009,
                    ..large.clone()
                },
                [true, true],
            ),
            (
                Plan {
                    transport: Transport::Ud,
                    pattern: Pattern::Stream,
                    ..large
                },
                [true, true],
            ),
        ] {
            assert_eq!(
                [is_refused(4096, 1024, &plan), is_refused(1024, 4096, &plan)],
                expected,
                "{plan:?}"
            );
        }
    }

    #[test]
    fn credits_can_outgrow_a_very_small_mtu() {
        let plan = |connections| Plan {
            count: Some(1),
            connections,
            ..Plan::default()
        };
        assert!(
            is_refused(1024, 512, &plan(8))
                && !is_refused(1024, 512, &plan(7))
                && !is_refused(4096, 1024, &plan(9999))
        );
    }
}
