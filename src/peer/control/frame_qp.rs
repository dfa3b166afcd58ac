//! An RC QP that carries frames: all of them under rdma_cm, and the clock probes beside a TCP connection.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use crate::engine::{ChannelSettings, MessageChannel};
use crate::error::Result;
use crate::os::wait_for;
use crate::plan::Side;
use crate::rdma::{Arming, CompChannel, Device, Pd, QpOwner};

pub struct FrameQp {
    pub(super) channel: MessageChannel,
    completions: Arc<CompChannel>,
    pub(super) pd: Arc<Pd>,
}

impl FrameQp {
    pub(super) fn new(
        name: &'static str,
        side: Side,
        owner: QpOwner,
        pd: Arc<Pd>,
        frame_bytes: usize,
    ) -> Result<Self> {
        let completions = CompChannel::new(pd.device())?;
        let settings = ChannelSettings {
            name,
            message_bytes: frame_bytes,
            dialled: side == Side::Client,
            channel: Some(&completions),
            label: 0,
        };
        Ok(Self {
            channel: MessageChannel::new(owner, &pd, &settings)?,
            completions,
            pd,
        })
    }

    pub(super) fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Sleeps until there may be a frame or a device's event, one of `others` is ready, or `timeout` has passed.
    pub(super) fn wait<'a>(
        &mut self,
        others: impl IntoIterator<Item = PollFd<'a>>,
        timeout: Duration,
    ) -> Result<()> {
        if self.channel.cq().arm()? == Arming::JustArmed {
            return Ok(());
        }
        let own = self
            .device()
            .event_fd()
            .into_iter()
            .chain([self.completions.as_fd()]);
        let mut all: Vec<_> = others.into_iter().collect();
        all.extend(own.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        wait_for(&mut all, timeout)?;
        while self.completions.next_event()?.is_some() {
            self.channel.cq().note_event();
        }
        Ok(())
    }
}
