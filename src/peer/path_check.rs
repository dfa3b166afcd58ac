//! Finds out whether the path drops large packets, as a switch with a smaller MTU than the ports' does.
//!
//! A dropped packet blocks its RC connection for good, so the check has a connection of its own. After the run the client
//! writes and reads back ever larger sizes on it, which tries both directions and needs nothing of the server's threads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::control::Control;
use crate::engine::Fault;
use crate::error::{Error, Result};
use crate::plan::{LinkLayer, Plan, Verb};
use crate::rdma::{
    Access, Addressing, Completions, Cq, CqFormat, CqSettings, MemoryRegion, Pd, Qp, QpOwner,
    QpSettings, RemoteMr, SendKind, SendWrChain,
};
use crate::trace::WarningKind;
use crate::units::format_size;

/// From InfiniBand's smallest MTU to more than a jumbo frame.
const SIZES: [u32; 7] = [256, 512, 1024, 2048, 4096, 8192, 16_384];
/// 67 ms, so that a packet lost by chance is sent again several times within the timeout.
const ACK_TIMEOUT: u8 = 14;
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
/// On a slow path, a size may take this many times as long as the one before.
const MAX_SLOWDOWN: u32 = 8;

/// Sizes in bytes: the largest that got through both ways, and the next, which did not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LargePacketLoss {
    pub passed: u32,
    pub dropped: u32,
}

impl LargePacketLoss {
    pub fn warning(self) -> WarningKind {
        WarningKind::LargePacketsDropped {
            passed: self.passed,
            dropped: self.dropped,
        }
    }

    /// Whether this can be why the plan's messages did not arrive. On iWARP, TCP joins small ones into large packets.
    pub fn explains(self, plan: &Plan, is_iwarp: bool) -> bool {
        is_iwarp || plan.wire_size() > self.passed
    }

    /// `symptom` is what the run saw.
    pub fn error(self, symptom: &Error) -> Error {
        let [passed, dropped] = [self.passed, self.dropped].map(|bytes| format_size(bytes.into()));
        Error::failed(format!(
            "small packets pass and large ones do not: {passed} gets through, and {dropped} does not"
        ))
        .noting(symptom)
        .help(WarningKind::LARGE_PACKETS_REMEDY)
    }
}

pub struct PathCheck {
    /// Once it is connected. It comes first so that it is destroyed before the buffer that it may be writing to.
    qp: Option<Arc<Qp>>,
    cq: Cq,
    buffer: Arc<MemoryRegion>,
    pd: Arc<Pd>,
    /// The server's buffer.
    pub target: RemoteMr,
}

impl PathCheck {
    /// On InfiniBand the subnet manager gives each path an MTU that all of its switches have.
    pub fn is_possible(pd: &Pd, port: u8) -> Result<bool> {
        Ok(pd.device().max_outstanding_reads() > 0
            && pd.device().port(port)?.link != LinkLayer::InfiniBand)
    }

    pub fn new(pd: &Arc<Pd>, target: RemoteMr) -> Result<Self> {
        let cq = Cq::new(
            pd.device(),
            &CqSettings {
                size: 4,
                ..CqSettings::small(CqFormat::PLAIN)
            },
        )?;
        let buffer = MemoryRegion::new(pd, SIZES[SIZES.len() - 1].into(), Access::ReadWrite)?;
        Ok(Self {
            qp: None,
            cq,
            buffer,
            pd: pd.clone(),
            target,
        })
    }

    pub fn remote(&self) -> RemoteMr {
        self.buffer.remote()
    }

    /// iWARP has none: TCP decides when to send again.
    pub fn ack_timeout(pd: &Pd) -> Option<u8> {
        (!pd.device().is_iwarp()).then_some(ACK_TIMEOUT)
    }

    pub fn create_qp(&mut self, owner: QpOwner) -> Result<Arc<Qp>> {
        let settings = QpSettings {
            send_cq: &self.cq,
            receive_cq: &self.cq,
            sends: 2,
            receives: 1,
            inline: 0,
            srq: None,
        };
        Ok(self.qp.insert(Qp::new(owner, &self.pd, &settings)?).clone())
    }

    /// Tries sizes up to `mtu`, or all of them on iWARP. It finds nothing if even the smallest fails.
    pub fn run(
        &mut self,
        control: &mut Control,
        mtu: u32,
    ) -> Result<Option<LargePacketLoss>, Fault> {
        let max_size = if self.pd.device().is_iwarp() {
            u32::MAX
        } else {
            mtu
        };
        let mut passed = None;
        let mut timeout = MIN_TIMEOUT;
        for size in SIZES.into_iter().filter(|&size| size <= max_size) {
            let Some(time) = self.time_round_trip(control, size, timeout)? else {
                return Ok(passed.map(|passed| LargePacketLoss {
                    passed,
                    dropped: size,
                }));
            };
            passed = Some(size);
            timeout = MIN_TIMEOUT
                .max(MAX_SLOWDOWN * time)
                .min(MIN_TIMEOUT.max(control.timeout()));
        }
        Ok(None)
    }

    /// How long it took to write `size` bytes and read them back, unless that failed.
    fn time_round_trip(
        &mut self,
        control: &mut Control,
        size: u32,
        timeout: Duration,
    ) -> Result<Option<Duration>, Fault> {
        let qp = self.qp.as_ref().expect("it was connected with the others");
        let started = Instant::now();
        for verb in [Verb::Write, Verb::Read] {
            let mut chain = SendWrChain::new(
                qp,
                &Addressing::Connected,
                SendKind::plain(verb),
                1,
                &self.buffer,
                0,
                size,
            )?;
            chain.set_target(0, self.target, 0);
            if chain.post(0, 1).is_err() {
                return Ok(None);
            }
        }
        let mut found = Completions::with_capacity(2);
        let mut outstanding = 2;
        loop {
            // Read before the poll, so that a pause of this process cannot pass for a dropped packet.
            let is_last_poll = started.elapsed() > timeout;
            while self.cq.poll(&mut found)? > 0 {
                if found
                    .entries()
                    .iter()
                    .any(|completion| !completion.succeeded())
                {
                    return Ok(None);
                }
                outstanding -= found.entries().len().min(outstanding);
            }
            if outstanding == 0 || is_last_poll {
                return Ok((outstanding == 0).then(|| started.elapsed()));
            }
            control.note_progress();
            control.poll()?;
            control.wait(None, Duration::from_micros(200))?;
        }
    }
}
