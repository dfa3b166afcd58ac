//! The `EMULATED_NIC*` environment variables, read at the first call.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::fabric::port::IpKind;
use crate::fault::Fault;
use crate::profile::{Network, Profile};
use crate::report;
use crate::shared::directory::MAX_SLOW_ADDRESSES;

const MAX_LIST: usize = 16;

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_environment);

pub struct Settings {
    pub profile: Profile,
    pub fabric: String,
    pub delay_ns: u64,
    pub link_delay_ns: u64,
    pub delay_to: Vec<(IpAddr, u64)>,
    pub clock_start: u64,
    pub wallclock_offset_ns: i64,
    pub faults: Vec<Fault>,
    pub truth: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub report_leaks: bool,
    pub report_calls: bool,
    pub enforce_memlock: bool,
    pub allow_post_in_batch: bool,
    pub listener_wait_ms: u64,
    /// As an `ibv_mtu`. A VLAN or a narrower link can put it below the port's.
    pub path_mtu: Option<u8>,
    pub has_ibacm: bool,
    pub enforce_address_lengths: bool,
    pub event_pipe: Option<PathBuf>,
    pub sysfs_folder: Option<String>,
    pub advertise_tm_cap_rc: bool,
    pub has_cm: bool,
    pub has_peermem: bool,
    pub grh_required: bool,
    pub subnet: u8,
    /// The addresses behind a RoCE port's GIDs, in the table's order. `None` leaves a hole.
    pub gid_addresses: Vec<Option<IpKind>>,
    /// The whole P_Key table.
    pub pkeys: Vec<u16>,
    /// The address by which peers' `DELAY_TO` knows this process when rdma_cm has not given one.
    pub address: Option<IpAddr>,
}

impl Settings {
    fn from_environment() -> Self {
        let mut profile = read("", Profile::named)
            .unwrap_or_else(|| Profile::named("mlx5").expect("it is listed"));
        profile.clock_khz = read("_CLOCK_KHZ", number).unwrap_or(profile.clock_khz);
        profile.clock_bits = read("_CLOCK_BITS", clock_bits).unwrap_or(profile.clock_bits);
        profile.clock_drift_ppm =
            read("_CLOCK_DRIFT_PPM", decimal).unwrap_or(profile.clock_drift_ppm);
        profile.active_mtu = read("_MTU", mtu_code).map(Into::into);
        profile.dmabuf &= read("_DMABUF", number::<u8>) != Some(0);
        let path = |text: &str| Ok(PathBuf::from(text));
        let switch = |name| read(name, number::<u8>).is_some_and(|value| value != 0);
        Self {
            profile,
            fabric: read("_FABRIC", |text| Ok(text.to_owned())).unwrap_or_default(),
            delay_ns: read("_DELAY_NS", number).unwrap_or(1000),
            link_delay_ns: read("_LINK_DELAY_NS", number).unwrap_or(0),
            delay_to: read("_DELAY_TO", slow_addresses).unwrap_or_default(),
            clock_start: read("_CLOCK_START", number).unwrap_or(1_000_000_000),
            wallclock_offset_ns: read("_WALLCLOCK_OFFSET_NS", number).unwrap_or(0),
            faults: read("_FAULT", |text| text.split(',').map(Fault::parse).collect())
                .unwrap_or_default(),
            truth: read("_TRUTH", path),
            log: read("_LOG", path),
            report_leaks: switch("_LEAKS"),
            report_calls: switch("_CALLS"),
            enforce_memlock: switch("_MEMLOCK"),
            allow_post_in_batch: switch("_POST_IN_BATCH"),
            listener_wait_ms: read("_LISTENER_WAIT_MS", number).unwrap_or(0),
            path_mtu: read("_PATH_MTU", mtu_code),
            has_ibacm: switch("_IBACM"),
            enforce_address_lengths: switch("_ADDRESS_LENGTHS"),
            event_pipe: read("_EVENTS", path),
            sysfs_folder: read("_SYSFS", |text| Ok(text.to_owned())),
            advertise_tm_cap_rc: switch("_TM_CAP_RC"),
            has_cm: !switch("_NO_CM"),
            has_peermem: switch("_PEERMEM"),
            grh_required: switch("_GRH_REQUIRED"),
            subnet: read("_SUBNET", number).unwrap_or(0),
            gid_addresses: read("_GIDS", gid_addresses).unwrap_or_else(|| {
                vec![
                    Some(IpKind::LinkLocal),
                    Some(IpKind::Ipv4),
                    None,
                    Some(IpKind::Ipv6),
                ]
            }),
            pkeys: pkey_table(profile.network),
            address: read("_ADDRESS", ip_address),
        }
    }
}

fn gid_addresses(text: &str) -> Result<Vec<Option<IpKind>>, String> {
    let kind = |name| match name {
        "link-local" => Ok(Some(IpKind::LinkLocal)),
        "ipv4" => Ok(Some(IpKind::Ipv4)),
        "ipv6" => Ok(Some(IpKind::Ipv6)),
        "none" => Ok(None),
        _ => Err("each item is link-local, ipv4, ipv6 or none".to_owned()),
    };
    short_list(text, kind)
}

/// Only InfiniBand has partitions.
fn pkey_table(network: Network) -> Vec<u16> {
    if network != Network::InfiniBand {
        return vec![0xffff];
    }
    let mut pkeys = read("_PKEYS", |text| short_list(text, number))
        .unwrap_or_else(|| vec![0xffff, 0x8001, 0x0002]);
    pkeys.resize(MAX_LIST, 0);
    pkeys
}

fn short_list<'a, T>(
    text: &'a str,
    item: impl Fn(&'a str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    if text.split(',').count() > MAX_LIST {
        return Err(format!("it has at most {MAX_LIST} items"));
    }
    text.split(',').map(item).collect()
}

fn ip_address(text: &str) -> Result<IpAddr, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not an IP address"))
}

fn mtu_code(text: &str) -> Result<u8, String> {
    let bytes: u32 = number(text)?;
    (1..=5)
        .find(|code| 128 << code == bytes)
        .ok_or_else(|| "it is a power of two from 256 to 4096".to_owned())
}

/// Reads one variable. An invalid value aborts the program, because ignoring it would let a test pass vacuously.
fn read<T>(suffix: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
    let name = format!("EMULATED_NIC{suffix}");
    let text = std::env::var(&name).ok().filter(|text| !text.is_empty())?;
    Some(
        parse(&text)
            .unwrap_or_else(|why| report::abort(&format!("cannot use {name}={text}: {why}"))),
    )
}

/// A whole number, in decimal or after `0x`.
pub fn number<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let value = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| i128::from_str_radix(digits, 16));
    value
        .ok()
        .and_then(|value| value.try_into().ok())
        .ok_or_else(|| format!("`{text}` is not a number in range"))
}

fn decimal(text: &str) -> Result<f64, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a number"))
}

fn clock_bits(text: &str) -> Result<u32, String> {
    number(text)
        .ok()
        .filter(|bits| *bits <= 64)
        .ok_or_else(|| "a clock has 0 to 64 bits".to_owned())
}

fn slow_addresses(text: &str) -> Result<Vec<(IpAddr, u64)>, String> {
    if text.split(',').count() > MAX_SLOW_ADDRESSES {
        return Err(format!(
            "at most {MAX_SLOW_ADDRESSES} addresses can be slow"
        ));
    }
    let pair = |item: &str| {
        let (address, delay) = item
            .split_once('=')
            .ok_or("each item is ADDRESS=NANOSECONDS")?;
        Ok((ip_address(address)?, number(delay)?))
    };
    text.split(',').map(pair).collect()
}
