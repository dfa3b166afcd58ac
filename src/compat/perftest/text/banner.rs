//! The banner: the settings as they took effect, and each QP's address.

use std::net::Ipv6Addr;

use serde_json::{Map, Value};

use super::RULE;
use crate::compat::perftest::line::CommandLine;
use crate::engine::Footprint;
use crate::peer::{ConnectedQp, QpAddress};
use crate::plan::{Connect, Datapath, LinkLayer, Memory, Op, Plan, Side};
use crate::trace::{HostInfo, RunInfo};
use crate::units::format_count;

pub struct Banner<'a> {
    line: &'a CommandLine,
    side: Side,
    plan: &'a Plan,
    own: &'a HostInfo,
    other: &'a HostInfo,
}

/// A line of the banner that has one setting, and its key in the JSON.
struct BannerSetting {
    label: &'static str,
    key: &'static str,
    value: Value,
    unit: &'static str,
}

fn on_or_off(is_on: bool) -> &'static str {
    if is_on { "ON" } else { "OFF" }
}

/// A number as C's `%#0*x` prints it, which gives 0 no prefix.
fn hex(number: impl Into<u64>, width: usize) -> String {
    match number.into() {
        0 => "0".repeat(width),
        number => format!("{number:#0width$x}"),
    }
}

impl<'a> Banner<'a> {
    /// The banner of `side`, once both ends are known.
    pub fn of(line: &'a CommandLine, side: Side, info: &'a RunInfo) -> Option<Self> {
        Some(Self {
            line,
            side,
            plan: &info.plan,
            own: info.end(side)?,
            other: info.end(side.other())?,
        })
    }

    fn title(&self) -> String {
        let operation = match self.plan.op {
            Op::Send | Op::Tagged => "Send",
            Op::SendImm => "Send_imm",
            Op::Write => "RDMA_Write",
            Op::WriteImm => "RDMA_Write_imm",
            Op::Read => "RDMA_Read",
            Op::FetchAdd => "Atomic FETCH_AND_ADD",
            Op::CmpSwap => "Atomic CMP_AND_SWAP",
        };
        let both_ways = if self.line.is_bidirectional {
            " Bidirectional"
        } else {
            ""
        };
        let listed = if self.plan.post_list > 1 {
            " Post List"
        } else {
            ""
        };
        let kind = if self.line.program.is_bandwidth() {
            "BW"
        } else {
            "Latency"
        };
        format!("{operation}{both_ways}{listed} {kind} Test")
    }

    fn is_on(&self, link: LinkLayer) -> bool {
        self.own.link_layer() == Some(link)
    }

    fn transport_type(&self) -> &'static str {
        if self.is_on(LinkLayer::Iwarp) {
            "IW"
        } else {
            "IB"
        }
    }

    fn connection_type(&self) -> String {
        self.plan.transport.name().to_uppercase()
    }

    fn uses_srq(&self) -> &'static str {
        on_or_off(self.plan.srq || self.plan.transport.properties().uses_xrc_domain)
    }

    fn relaxed_ordering(&self) -> &'static str {
        on_or_off(self.own.relaxed_ordering == Some(true))
    }

    /// An end that sends nothing shows how the other posts, if that is known, and otherwise what was asked for.
    fn uses_ibv_wr(&self) -> &'static str {
        let posting = self
            .own
            .posting
            .as_deref()
            .or(self.other.posting.as_deref());
        on_or_off(
            posting.map_or(self.plan.datapath == Datapath::Verbs, |name| {
                name == "ibv_wr"
            }),
        )
    }

    fn shows_gids(&self) -> bool {
        !self.is_on(LinkLayer::InfiniBand) || self.line.gid_index.is_some()
    }

    fn exchange_method(&self) -> &'static str {
        if self.plan.connect == Connect::Cm {
            "rdma_cm"
        } else {
            "Ethernet"
        }
    }

    fn tos(&self) -> Option<u8> {
        self.plan.tos.filter(|_| self.plan.connect == Connect::Cm)
    }

    /// The lines between the two-column ones and the method of exchange.
    fn settings(&self) -> Vec<BannerSetting> {
        let (line, plan) = (self.line, self.plan);
        let is_active = self.side == line.active_side();
        let sends = is_active || line.is_bidirectional;
        let receives = (!is_active || line.is_bidirectional) && !plan.op.is_one_sided();
        let rx_depth = plan.rx_depth * if plan.srq { plan.connections } else { 1 };
        let is_bandwidth = line.program.is_bandwidth();
        let link = if self.is_on(LinkLayer::InfiniBand) {
            "IB"
        } else {
            "Ethernet"
        };
        let gid_index = self.own.gid_index.filter(|_| self.shows_gids());
        let rocm = matches!(plan.memory_of(self.side), Memory::Rocm(_));
        let number = |is_shown: bool, value: u32| is_shown.then_some(Value::from(value));
        #[rustfmt::skip]
        let all = [
            ("TX depth        ", "TX_depth", number(sends, plan.depth), ""),
            ("Post List       ", "Post_List", number(plan.post_list > 1, plan.post_list), ""),
            ("RX depth        ", "RX_depth", number(receives, rx_depth), ""),
            ("CQ Moderation   ", "CQ_Moderation", number(is_bandwidth, plan.signal_every), ""),
            ("CQE Poll Batch  ", "CQE_Poll_Batch", number(is_bandwidth, plan.poll_batch), ""),
            ("Mtu             ", "Mtu", Some(self.own.mtu.min(self.other.mtu).into()), "[B]"),
            ("Link type       ", "Link_type", Some(link.into()), ""),
            ("GID index       ", "GID_index", gid_index.map(Value::from), ""),
            ("Max inline data ", "Max_inline_data", number(!plan.op.fetches(), plan.inline), "[B]"),
            ("Outstand reads  ", "Outstand_reads", plan.outstanding_reads.map(Value::from), ""),
            ("rdma_cm QPs\t ", "rdma_cm_QPs", Some(on_or_off(plan.connect == Connect::Cm).into()), ""),
            ("Use ROCm memory ", "Use_ROCm_memory", rocm.then(|| "ON".into()), ""),
        ];
        let shown = |(label, key, value, unit): (_, _, Option<Value>, _)| {
            Some(BannerSetting {
                label,
                key,
                value: value?,
                unit,
            })
        };
        all.into_iter().filter_map(shown).collect()
    }

    /// The number has separators, so that a search for the size still finds the row first.
    fn gpu_line(&self) -> Option<String> {
        let memory = Some(self.plan.memory_of(self.side)).filter(|memory| memory.is_gpu())?;
        let bytes = format_count(Footprint::message_buffers(self.plan, self.side));
        let registration = self.own.gpu_registration.as_deref().unwrap_or("its driver");
        Some(format!(
            "allocated {bytes} bytes of GPU buffer on {memory}, registered with {registration}\n"
        ))
    }

    fn address_lines(&self, name: &str, end: &HostInfo, qp: &QpAddress) -> String {
        let mut text = format!(
            " {name} address: LID {} QPN {} PSN {}",
            hex(end.lid.unwrap_or(0), 4),
            hex(qp.qp_num, 6),
            hex(qp.psn, 6)
        );
        if self.plan.op == Op::Read {
            text += &format!(" OUT {}", hex(self.plan.outstanding_reads.unwrap_or(0), 4));
        }
        if matches!(self.plan.op, Op::Read | Op::Write) {
            text += &format!(" RKey {} VAddr {}", hex(qp.rkey, 8), hex(qp.address, 16));
        }
        if let Some(gid) = end
            .gid
            .parse::<Ipv6Addr>()
            .ok()
            .filter(|_| self.shows_gids())
        {
            text += &format!(
                "\n GID: {}",
                gid.octets().map(|byte| format!("{byte:02}")).join(":")
            );
        }
        text + "\n"
    }

    /// Everything before the table's heading. `qps` are as the client sees them.
    pub fn text(&self, qps: &[ConnectedQp]) -> String {
        let (plan, device) = (self.plan, &self.own.device);
        let mut text = self.gpu_line().unwrap_or_default();
        text += &format!("{RULE}                    {}\n", self.title());
        if self.line.uses_events {
            text += &format!(
                " Test with events. Using {device}_comp{}\n",
                plan.comp_vector.unwrap_or(0)
            );
        }
        text += &format!(" Dual-port       : OFF\t\tDevice         : {device}\n");
        text += &format!(
            " Number of qps   : {}\t\tTransport type : {}\n",
            plan.connections,
            self.transport_type()
        );
        text += &format!(
            " Connection type : {}\t\tUsing SRQ      : {}\n",
            self.connection_type(),
            self.uses_srq()
        );
        text += &format!(
            " PCIe relax order: {}\n ibv_wr* API     : {}\n",
            self.relaxed_ordering(),
            self.uses_ibv_wr()
        );
        for BannerSetting {
            label, value, unit, ..
        } in self.settings()
        {
            let value = value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned);
            text += &format!(" {label}: {value}{unit}\n");
        }
        let tos = self
            .tos()
            .map_or_else(String::new, |tos| format!(" \tTOS    : {tos}"));
        text += &format!(" Data ex. method : {}{tos}\n{RULE}", self.exchange_method());
        if self.line.has_cm_qps && self.side != self.line.active_side() {
            // perftest has two lines here, and scripts count lines and rules.
            text += &format!(
                " The client's rdma_cm QPs have connected\n from {}\n{RULE}",
                self.other.address
            );
        }
        for (name, end, side) in [
            ("local", self.own, self.side),
            ("remote", self.other, self.side.other()),
        ] {
            for qp in qps {
                let address = if side == Side::Client {
                    &qp.local
                } else {
                    &qp.remote
                };
                text += &self.address_lines(name, end, address);
            }
        }
        text
    }

    pub fn test_info(&self) -> Map<String, Value> {
        let mut info = Map::new();
        let mut add = |key: &str, value: Value| info.insert(key.to_owned(), value);
        add("test", self.title().replace(' ', "_").into());
        if self.line.uses_events {
            let vector = self.plan.comp_vector.unwrap_or(0);
            add(
                "Test with events",
                format!("Using_{}_comp{vector}", self.own.device).into(),
            );
        }
        add("Dual_port", "OFF".into());
        add("Device", self.own.device.as_str().into());
        add("Number_of_qps", self.plan.connections.into());
        add("Transport_type", self.transport_type().into());
        add("Connection_type", self.connection_type().into());
        add("Using_SRQ", self.uses_srq().into());
        add("PCIe_relax_order", self.relaxed_ordering().into());
        add("ibv_wr_API", self.uses_ibv_wr().into());
        add("Use_ROCm_memory", "OFF".into());
        for setting in self.settings() {
            add(setting.key, setting.value);
        }
        if let Memory::Cuda(number) = self.plan.memory_of(self.side) {
            add("cuda_device", number.into());
        }
        add("Data_ex_method", self.exchange_method().into());
        if let Some(tos) = self.tos() {
            add("TOS", tos.into());
        }
        info
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_printed_as_printf_prints_them() {
        assert_eq!(
            [hex(0u8, 4), hex(5u8, 4), hex(17u8, 6), hex(0xab_cdefu32, 6)],
            ["0000", "0x05", "0x0011", "0xabcdef"]
        );
    }
}
