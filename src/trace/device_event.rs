//! What an end's device reported during a run, such as its port going down.

use serde::{Deserialize, Serialize};

use super::{PeerClock, Warning, WarningCode};
use crate::choice::choice;
use crate::error::{Error, ErrorKind};
use crate::plan::Side;
use crate::units::format_moment;

/// The most events that a message spells out.
const MAX_DESCRIBED: usize = 4;

choice! {
    /// The most serious kind comes first.
    DeviceEventKind {
        DeviceRemoved = "device-removed",
        DeviceFatal = "device-fatal",
        PortDown = "port-down",
        BondFailover = "bond-failover",
        BondLinkDown = "bond-link-down",
        AddressChange = "address-change",
        CqError = "cq-error",
        SrqError = "srq-error",
        QpFatal = "qp-fatal",
        QpAccessError = "qp-access-error",
        QpRequestError = "qp-request-error",
        LidChange = "lid-change",
        SmChange = "sm-change",
        ClientReregister = "client-reregister",
        PortUp = "port-up",
        PkeyChange = "pkey-change",
        GidChange = "gid-change",
    }
}

impl DeviceEventKind {
    fn description(self) -> &'static str {
        match self {
            Self::DeviceRemoved => "the device was removed",
            Self::DeviceFatal => "the device reported a fatal error",
            Self::PortDown => "the port went down",
            Self::BondFailover => "the bond failed over",
            Self::BondLinkDown => "a link of the bond went down",
            Self::AddressChange => "a failover changed the bond's hardware address",
            Self::CqError => "a CQ overflowed or failed",
            Self::SrqError => "an SRQ failed",
            Self::QpFatal => "a QP failed",
            Self::QpAccessError => "a QP refused an access to its memory",
            Self::QpRequestError => "a QP received an invalid request",
            Self::LidChange => "the port's link-layer address changed",
            Self::SmChange => "the subnet manager changed",
            Self::ClientReregister => "the subnet manager asked its clients to register again",
            Self::PortUp => "the port came up",
            Self::PkeyChange => "the port's P_Key table changed",
            Self::GidChange => "the port's GID table changed",
        }
    }

    /// `None` for the changes to a port's tables, which any new address or partition causes.
    fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::DeviceRemoved
            | Self::DeviceFatal
            | Self::CqError
            | Self::SrqError
            | Self::QpFatal
            | Self::QpAccessError
            | Self::QpRequestError => "see dmesg on that host",
            Self::PortDown | Self::PortUp => {
                "check the cable, the transceivers and the switch's log, and repeat the run"
            }
            Self::BondFailover | Self::BondLinkDown | Self::AddressChange => {
                "/proc/net/bonding/* on that host shows which link failed; repeat the run"
            }
            Self::LidChange | Self::SmChange | Self::ClientReregister => {
                "see dmesg, and on InfiniBand the subnet manager's log, and repeat the run"
            }
            Self::PkeyChange | Self::GidChange => return None,
        })
    }
}

/// One event. The kernel gives it no time, so the times are those at which cqtrace read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceEvent {
    /// A string, because a later release may have one that [`DeviceEventKind`] lacks.
    pub kind: String,
    /// On the run's timeline. Missing if the run failed before it had one.
    pub at_ns: Option<i64>,
    /// On that host's CLOCK_REALTIME, for comparing with logs.
    pub unix_ns: i64,
    /// On that host's CLOCK_MONOTONIC_RAW.
    pub monotonic_ns: i64,
}

impl DeviceEvent {
    fn known_kind(&self) -> Option<DeviceEventKind> {
        DeviceEventKind::ALL
            .iter()
            .copied()
            .find(|kind| kind.name() == self.kind)
    }

    fn time_on_timeline(&self, side: Side, clock: &PeerClock) -> Option<i64> {
        let since_start = self.monotonic_ns.checked_sub(clock.started_monotonic_ns?)?;
        if side == Side::Client {
            return Some(since_start);
        }
        let on_server = since_start.checked_sub(clock.offset_ns?)?;
        Some((on_server as f64 / (1.0 + clock.drift_ppm.unwrap_or(0.0) / 1e6)) as i64)
    }
}

/// One end's events, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceEvents {
    #[serde(rename = "device_events")]
    pub kept: Vec<DeviceEvent>,
    /// How many more there were.
    #[serde(rename = "device_events_omitted")]
    pub omitted: u64,
}

impl DeviceEvents {
    /// Beyond this many, only the first of each kind is kept.
    const MAX_KEPT: usize = 64;

    pub fn has(&self, kind: DeviceEventKind) -> bool {
        self.kept.iter().any(|event| event.kind == kind.name())
    }

    pub fn push(&mut self, kind: DeviceEventKind, unix_ns: i64, monotonic_ns: i64) {
        if self.kept.len() >= Self::MAX_KEPT && self.has(kind) {
            self.omitted += 1;
            return;
        }
        self.kept.push(DeviceEvent {
            kind: kind.name().to_owned(),
            at_ns: None,
            unix_ns,
            monotonic_ns,
        });
    }

    /// Sets each event's `at_ns`.
    pub fn place_on_timeline(&mut self, side: Side, clock: &PeerClock) {
        for event in &mut self.kept {
            event.at_ns = event.time_on_timeline(side, clock);
        }
    }

    /// The events that can disturb a run, with their times.
    fn disturbances(&self) -> impl Iterator<Item = (DeviceEventKind, Option<i64>)> {
        self.kept
            .iter()
            .filter_map(|event| Some((event.known_kind()?, event.at_ns)))
            .filter(|(kind, _)| kind.remedy().is_some())
    }

    /// Such as "on the client, the port went down at 1.203 s, then the port came up at 1.503 s".
    fn describe(&self, side: Side, is_wanted: impl Fn(DeviceEventKind) -> bool) -> Option<String> {
        let mut wanted = self.disturbances().filter(|&(kind, _)| is_wanted(kind));
        let describe = |(kind, at_ns): (DeviceEventKind, Option<i64>)| match at_ns {
            Some(at_ns @ 0..) => format!("{} at {}", kind.description(), format_moment(at_ns)),
            Some(_) => format!("{} during the set-up", kind.description()),
            None => kind.description().to_owned(),
        };
        let first: Vec<String> = wanted.by_ref().take(MAX_DESCRIBED).map(describe).collect();
        let rest = match self.omitted.saturating_add(wanted.count() as u64) {
            0 => String::new(),
            more => format!(", and {more} more"),
        };
        (!first.is_empty()).then(|| format!("on the {side}, {}{rest}", first.join(", then ")))
    }

    pub fn warning(&self, side: Side) -> Option<Warning> {
        let most_serious = self.disturbances().map(|(kind, _)| kind).min()?;
        Some(Warning::new(
            WarningCode::DeviceEvents,
            self.describe(side, |_| true)?,
            most_serious.remedy()?,
        ))
    }

    /// Adds the events to a run's error. They are not given as its cause, since a run can outlive any of them. The loss
    /// of the device is left out, because it has an error of its own.
    pub fn note_in(&self, error: Error, side: Side) -> Error {
        match self.describe(side, |kind| kind > DeviceEventKind::DeviceFatal) {
            Some(events)
                if error.kind() == ErrorKind::Failed && !error.message().contains(&events) =>
            {
                error.noting(events)
            }
            _ => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceEventKind::{DeviceFatal, GidChange, PortDown, PortUp};
    use super::*;

    #[test]
    fn the_servers_events_are_placed_with_its_clocks_offset_and_drift() {
        let clock = PeerClock {
            started_monotonic_ns: Some(5_000_000_000),
            offset_ns: Some(70_000_000_000),
            drift_ppm: Some(100.0),
            ..PeerClock::default()
        };
        let mut events = DeviceEvents::default();
        events.push(PortDown, 0, 85_001_000_000);
        events.push(PortUp, 0, i64::MIN);
        events.place_on_timeline(Side::Server, &clock);
        assert!((events.kept[0].at_ns.unwrap() - 10_000_000_000).abs() <= 1);
        assert_eq!(events.kept[1].at_ns, None);
    }

    #[test]
    fn a_port_that_keeps_flapping_fills_neither_memory_nor_the_warning_and_hides_no_other_kind() {
        let mut events = DeviceEvents::default();
        for _ in 0..500 {
            events.push(PortDown, 0, 0);
            events.push(PortUp, 0, 0);
        }
        events.push(DeviceFatal, 0, 0);
        assert_eq!((events.kept.len(), events.omitted), (65, 936));
        let warning = events.warning(Side::Client).unwrap();
        assert!(warning.message.ends_with("the port came up, and 997 more"));
        assert_eq!(warning.remedy, "see dmesg on that host");
    }

    #[test]
    fn a_new_address_or_a_later_releases_kind_is_no_warning() {
        let mut events = DeviceEvents::default();
        events.push(GidChange, 0, 0);
        events.kept.push(DeviceEvent {
            kind: "novelty".to_owned(),
            ..DeviceEvent::default()
        });
        assert_eq!(events.warning(Side::Server), None);
    }
}
