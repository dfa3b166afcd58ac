//! Chooses the settings that the user left unset, so that they fit the count and both devices.

use super::{DeviceCaps, Plan, Verb};
use crate::error::Result;

/// A plan, and the limits that the user set. Limits left unset are lowered to fit the devices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub plan: Plan,
    pub depth: Option<u32>,
    pub rx_depth: Option<u32>,
    pub inline: Option<u32>,
    pub tags: Option<u32>,
}

/// `--verify` gives each message in flight its own buffer. The default depth keeps those buffers
/// within this many bytes.
const MAX_VERIFY_BYTES: u64 = 256 << 20;

/// perftest's sizes. With its headers, each fills the 256 bytes that mlx5 can write along with the doorbell (BlueFlame).
fn default_inline(plan: &Plan) -> u32 {
    match plan.op.verb() {
        _ if plan.gpu_sender().is_some() => 0,
        _ if plan.transport.is_datagram() => 188,
        Verb::Write => 220,
        _ => 236,
    }
}

impl Request {
    /// Fits the plan to `devices`. With no devices, it makes only the checks that are possible
    /// before connecting.
    pub fn fit(&self, devices: &[&DeviceCaps]) -> Result<Plan> {
        let defaults = Plan::default();
        let mut plan = Plan {
            depth: self.depth.unwrap_or(defaults.depth),
            rx_depth: self.rx_depth.unwrap_or(defaults.rx_depth),
            inline: self.inline.unwrap_or(default_inline(&self.plan)),
            tags: self.tags,
            ..self.plan.clone()
        };
        plan.check_ranges()?;
        let limited_by = |wanted: u32, limit: &dyn Fn(&DeviceCaps) -> u32| {
            devices
                .iter()
                .map(|device| limit(device))
                .fold(wanted, u32::min)
        };
        let messages = plan.count.map_or(u32::MAX, |count| {
            count.max(plan.warmup).try_into().unwrap_or(u32::MAX)
        });

        if self.depth.is_none() {
            // Each unit of depth brings one send buffer and four receive buffers.
            let unit = 5 * u64::from(plan.size) * u64::from(plan.connections);
            let affordable = if plan.has_buffer_per_message() {
                MAX_VERIFY_BYTES / unit.max(1)
            } else {
                u64::MAX
            };
            let wanted = plan
                .depth
                .min(messages)
                .min(affordable.try_into().unwrap_or(u32::MAX));
            plan.depth = limited_by(wanted, &|device| plan.max_depth(device)).max(plan.min_depth());
        }
        if plan.op.is_tagged() && self.tags.is_none() {
            let wanted = self.rx_depth.unwrap_or(4 * plan.depth).min(messages);
            let room = |device: &DeviceCaps| {
                (device.max_cqe / plan.connections_per_cq()).saturating_sub(1) / 4
            };
            plan.tags = Some(limited_by(wanted, &|device| {
                device.max_tags.min(room(device))
            }));
        }
        if self.rx_depth.is_none() {
            // By default there are no more credits than tags, so a message is unexpected only if
            // the user sets --tags or --rx-depth to cause that.
            let tags = match plan.tags {
                Some(tags) if self.tags.is_none() => tags,
                _ => u32::MAX,
            };
            let wanted = (4 * plan.depth).min(messages).min(tags);
            plan.rx_depth =
                limited_by(wanted, &|device| plan.max_rx_depth(device)).max(plan.min_rx_depth());
        }
        plan.inline = limited_by(plan.inline, &|device| match self.inline {
            None => (device.preferred_inline.unwrap_or(u32::MAX)).min(device.max_inline),
            // Such a device runs with any --inline, so a script that gives one must not be refused.
            Some(_) if device.clamps_inline => device.max_inline,
            Some(asked) => asked,
        });
        plan.outstanding_reads = if plan.op.fetches() {
            devices
                .iter()
                .map(|device| device.max_outstanding_reads)
                .chain(plan.outstanding_reads)
                .min()
        } else {
            None
        };
        plan.check()?;
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::plan::{Memory, Op, Pattern, Transport, Wait};

    /// Soft-RoCE's limits.
    fn device() -> DeviceCaps {
        DeviceCaps {
            name: "dev0".to_owned(),
            max_qp: 1 << 20,
            max_qp_wr: 1 << 20,
            max_cqe: 32_767,
            max_srq_wr: 1 << 20,
            max_message: 1 << 23,
            max_inline: 512,
            max_outstanding_reads: 128,
            comp_vectors: 2,
            mtu: 4096,
            ud: true,
            ..DeviceCaps::default()
        }
    }

    fn request(change: impl FnOnce(&mut Request)) -> Request {
        let mut request = Request::default();
        request.plan.count = Some(1000);
        change(&mut request);
        request
    }

    #[test]
    fn defaults_shrink_to_the_count_and_the_smaller_device() {
        let small = DeviceCaps {
            max_inline: 80,
            max_outstanding_reads: 16,
            ..device()
        };
        let depths = |request: Request| {
            let plan = request.fit(&[&device(), &small]).unwrap();
            assert_eq!(plan.check_device(&small), Ok(()));
            (
                plan.depth,
                plan.rx_depth,
                plan.inline,
                plan.outstanding_reads,
            )
        };
        assert_eq!(depths(request(|_| ())), (128, 512, 80, None));
        assert_eq!(
            depths(request(|r| r.plan.count = Some(10))),
            (10, 10, 80, None)
        );
        assert_eq!(
            depths(request(|r| r.plan.count = Some(0))),
            (1, 1, 80, None)
        );
        assert_eq!(
            depths(request(|r| r.plan.connections = 1024)),
            (31, 31, 80, None)
        );
        assert_eq!(depths(request(|r| r.depth = Some(16))), (16, 64, 80, None));
        assert_eq!(
            depths(request(|r| r.plan.signal_every = 200)),
            (200, 800, 80, None)
        );
        assert_eq!(
            depths(request(|r| r.plan.op = Op::Read)),
            (128, 512, 80, Some(16))
        );
    }

    #[test]
    fn the_default_inline_size_is_perftests_and_a_queue_has_room_for_the_message_alone() {
        let inline = |transport, op, size| {
            let asked =
                request(|r| (r.plan.transport, r.plan.op, r.plan.size) = (transport, op, size));
            let plan = asked.fit(&[&device()]).unwrap();
            (plan.inline, plan.inline_bytes())
        };
        assert_eq!(inline(Transport::Rc, Op::Send, 236), (236, 236));
        assert_eq!(inline(Transport::Rc, Op::Send, 237), (236, 0));
        assert_eq!(inline(Transport::Rc, Op::Tagged, 100), (236, 116));
        assert_eq!(inline(Transport::Rc, Op::WriteImm, 221), (220, 0));
        assert_eq!(inline(Transport::Ud, Op::Send, 64), (188, 64));
        assert_eq!(inline(Transport::Rc, Op::Read, 64).1, 0);
    }

    #[test]
    fn inline_is_off_only_when_a_payload_comes_from_a_gpu() {
        let inline = |pattern, op, memory, peer_memory| {
            let asked = request(|r| {
                (r.plan.pattern, r.plan.op) = (pattern, op);
                (r.plan.memory, r.plan.peer_memory) = (memory, peer_memory);
            });
            asked.fit(&[&device()]).unwrap().inline_bytes()
        };
        let (host, gpu) = (Memory::Host, Memory::Cuda(0));
        assert_eq!(inline(Pattern::Stream, Op::Send, gpu, host), 0);
        assert_eq!(inline(Pattern::Stream, Op::Write, host, gpu), 100);
        assert_eq!(inline(Pattern::Pingpong, Op::Send, host, gpu), 0);
    }

    #[test]
    fn write_ping_pong_has_rows_for_arrivals_and_needs_a_byte_that_the_cpu_can_poll() {
        let fit = |change: fn(&mut Plan)| {
            request(|r| {
                (r.plan.pattern, r.plan.op) = (Pattern::Pingpong, Op::Write);
                change(&mut r.plan);
            })
            .fit(&[])
        };
        let plan = fit(|plan| plan.verify = true).unwrap();
        assert_eq!(plan.streams().count(), 4);
        assert!(!plan.consumes_receives());
        let refusal = |change| fit(change).unwrap_err().message().to_owned();
        assert!(refusal(|plan| plan.size = 0).contains("--size 0"));
        assert!(refusal(|plan| plan.wait = Wait::Event).contains("--wait event"));
        assert!(
            refusal(|plan| plan.peer_memory = Memory::Rocm(1)).contains("--peer-memory rocm:1")
        );
    }

    #[test]
    fn a_chosen_depth_is_refused_with_the_most_that_fits() {
        let plan = request(|r| (r.plan.connections, r.depth) = (256, Some(128)))
            .fit(&[&device()])
            .unwrap();
        let error = plan.check_device(&device()).unwrap_err();
        assert_eq!(
            (error.kind(), error.remedy()),
            (ErrorKind::Unsupported, Some("use --depth 127 or less"))
        );
    }

    #[test]
    fn impossible_combinations_are_usage_errors() {
        let changes: [fn(&mut Request); 7] = [
            |r| (r.plan.transport, r.plan.op) = (Transport::Ud, Op::Write),
            |r| (r.plan.pattern, r.plan.op) = (Pattern::Pingpong, Op::Read),
            |r| r.plan.op = Op::FetchAdd,
            |r| (r.depth, r.plan.post_list, r.plan.signal_every) = (Some(4), 3, 4),
            |r| r.plan.threads = 2,
            |r| r.plan.signal_every = 0,
            |r| r.plan.duration_ns = Some(1_000_000_000),
        ];
        for change in changes {
            let error = request(change).fit(&[]).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Usage && error.remedy().is_some(),
                "{error:?}"
            );
        }
    }
}
