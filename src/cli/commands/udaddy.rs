//! `cqtrace udaddy`.

use clap::Args;

use super::ucmatose::{SharedArgs, print_flag, starts_with};
use crate::compat::Tool;
use crate::error::Result;
use crate::output::log;
use crate::rdma::PortSpace;

/// rdma-core's udaddy always uses this port.
const PORT: u16 = 7174;

const EXAMPLES: &str = "\
Either end can be rdma-core's own udaddy. A link to cqtrace named udaddy runs this command. The port is always 7174.

Examples:
  cqtrace udaddy -c 4 -C 100                          The server
  cqtrace udaddy -s node1 -c 4 -C 100 --csv t.csv     The client, saving its own end's messages";

fn numbered_space(text: &str) -> Result<PortSpace, String> {
    let number = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    let spaces = [PortSpace::Udp, PortSpace::Ipoib];
    let [udp, ipoib] = spaces.map(|space| space as u32);
    spaces.into_iter().find(|&space| number == Ok(space as u32)).ok_or_else(|| {
format!("this is the port space, not the port: expected {udp:#x} for UDP or {ipoib:#x} for IPoIB")
})
}

#[derive(Args, Debug)]
#[command(after_help = EXAMPLES, args_override_self = true, mut_arg("print", print_flag))]
pub struct UdaddyArgs {
    /// The port space: udp or ipoib
    #[arg(short = 'P', long, value_name = "SPACE", default_value = "udp")]
    port_space: String,

    /// The port space by number: 0x111 for UDP, 0x2 for IPoIB
    #[arg(short = 'p', value_name = "NUMBER", value_parser = numbered_space)]
    numbered_space: Option<PortSpace>,

    #[command(flatten)]
    shared: SharedArgs,
}

impl UdaddyArgs {
    pub fn run(self) -> Result<()> {
        let is_ipoib = starts_with(&self.port_space, "ipoib");
        if !is_ipoib && !starts_with(&self.port_space, "udp") {
            log("Warning: unknown port space format");
        }
        let space = if is_ipoib {
            PortSpace::Ipoib
        } else {
            self.numbered_space.unwrap_or(PortSpace::Udp)
        };
        self.shared
            .run(&self.shared.compat_plan(Tool::Udaddy, PORT, space))
    }
}
