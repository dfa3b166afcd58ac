//! The device and port that one end's command line chooses.

use std::sync::Arc;

use super::line::CommandLine;
use crate::connect::LocalChoice;
use crate::error::{Error, Result};
use crate::plan::Connect;
use crate::rdma::{Device, DeviceName};

pub struct OwnPort {
    device: DeviceName,
    pub mtu: u32,
    pub is_iwarp: bool,
}

/// The named device, or else the first on which the port is active.
fn open_device(line: &CommandLine) -> Result<Arc<Device>> {
    if let Some(name) = &line.device {
        return Device::open(name);
    }
    let mut devices: Vec<_> = Device::open_all()?.into_iter().map(|(_, it)| it).collect();
    let is_active =
        |device: &Arc<Device>| device.port(line.device_port).is_ok_and(|it| it.is_active());
    let first_active = devices
        .iter()
        .position(|it| it.as_ref().is_ok_and(is_active));
    devices.swap_remove(first_active.unwrap_or(0))
}

impl OwnPort {
    pub fn find(line: &CommandLine) -> Result<Self> {
        let device = open_device(line)?;
        let (name, port) = (device.name(), line.device_port);
        let see_devices = "choose another with -d and -i; `cqtrace devices` shows each port";
        if !device.ports().any(|other| other == port) {
            return Err(Error::failed(format!("{name} has no port {port}")).help(see_devices));
        }
        let info = device.port(port)?;
        if !info.is_active() {
            let state = info.state;
            return Err(
                Error::failed(format!("port {port} of {name} is {state}")).help(see_devices)
            );
        }
        if device.is_iwarp() && line.connect() == Connect::Tcp {
            return Err(Error::failed(format!(
                "{name} is an iWARP device, which connects only through rdma_cm"
            ))
            .help("add -R at both ends"));
        }
        Ok(Self {
            device: DeviceName {
                name,
                port: Some(port),
            },
            mtu: info.mtu,
            is_iwarp: device.is_iwarp(),
        })
    }

    /// Under rdma_cm the address decides the device, as in perftest.
    pub fn choice(&self, line: &CommandLine, connect: Connect) -> LocalChoice {
        let by_hand = connect == Connect::Tcp;
        LocalChoice {
            bind: line.bind.clone(),
            device: by_hand.then(|| self.device.clone()),
            gid_index: line.gid_index.filter(|_| by_hand),
            only_ipv6_gids: by_hand && line.prefers_ipv6_gid && line.gid_index.is_none(),
        }
    }
}
