//! A network interface's statistics, as `ethtool -S` shows them. Reading them needs no privilege.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

// From linux/ethtool.h.
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSTATS: u32 = 0x1d;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETH_SS_STATS: u32 = 1;
const ETH_GSTRING_LEN: usize = 32;

/// The kernel writes as many statistics as the driver has at that moment, whatever room the caller
/// has, and the number changes with the interface's queues. So buffers have room for this many,
/// which is ten times what mlx5 has with its most queues. Their unused pages are never touched.
const MAX_STATISTICS: usize = 1 << 17;

pub struct InterfaceStatistics {
    socket: OwnedFd,
    interface: [libc::c_char; libc::IFNAMSIZ],
    /// The number of statistics that the driver had when their names were read.
    count: usize,
    /// The place and the name of each statistic that is wanted.
    wanted: Vec<(usize, String)>,
}

impl InterfaceStatistics {
    /// Returns `None` if the interface has no statistic whose name `is_wanted`.
    pub fn open(interface: &str, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let mut name = [0; libc::IFNAMSIZ];
        for (place, byte) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
            *place = byte as libc::c_char;
        }
        let flags = SockFlag::SOCK_CLOEXEC;
        let mut statistics = Self {
            socket: socket(AddressFamily::Inet, SockType::Datagram, flags, None).ok()?,
            interface: name,
            count: 0,
            wanted: Vec::new(),
        };

        // `struct ethtool_sset_info`: the command, padding, a 64-bit mask of sets, and their sizes.
        let mut sizes = [0, 1 << ETH_SS_STATS, 0];
        statistics.request(ETHTOOL_GSSET_INFO, &mut sizes)?;
        let count = bytemuck::cast_slice::<u64, u32>(&sizes)[4] as usize;
        if count == 0 || count > MAX_STATISTICS / 2 {
            return None;
        }

        // `struct ethtool_gstrings`: the command, the set, the number of names, and the names.
        let mut buffer = vec![0u64; 2 + MAX_STATISTICS * ETH_GSTRING_LEN / 8];
        bytemuck::cast_slice_mut::<u64, u32>(&mut buffer)[1] = ETH_SS_STATS;
        statistics.request(ETHTOOL_GSTRINGS, &mut buffer)?;
        statistics.count = bytemuck::cast_slice::<u64, u32>(&buffer)[2] as usize;
        let names = bytemuck::cast_slice::<u64, u8>(&buffer)[12..].chunks(ETH_GSTRING_LEN);
        statistics.wanted = names
            .take(statistics.count)
            .map(|name| {
                String::from_utf8_lossy(name)
                    .trim_end_matches('\0')
                    .to_owned()
            })
            .enumerate()
            .filter(|(_, name)| is_wanted(name))
            .collect();
        (!statistics.wanted.is_empty()).then_some(statistics)
    }

    /// The wanted statistics. There are none if the driver's list has changed since it was opened.
    pub fn read(&self) -> Vec<(&str, u64)> {
        // `struct ethtool_stats`: the command, the number of values, and the values.
        let mut buffer = vec![0u64; 1 + MAX_STATISTICS];
        let is_read = self.request(ETHTOOL_GSTATS, &mut buffer).is_some();
        if !is_read || bytemuck::cast_slice::<u64, u32>(&buffer)[1] as usize != self.count {
            return Vec::new();
        }
        let wanted = self.wanted.iter();
        wanted
            .map(|(place, name)| (name.as_str(), buffer[1 + place]))
            .collect()
    }

    /// `buffer` holds the command's structure, whose first 32 bits are filled in here.
    #[allow(unsafe_code)]
    fn request(&self, command: u32, buffer: &mut [u64]) -> Option<()> {
        bytemuck::cast_slice_mut::<u64, u32>(buffer)[0] = command;
        let mut request = libc::ifreq {
            ifr_name: self.interface,
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_data: buffer.as_mut_ptr().cast(),
            },
        };
        // SAFETY: each caller's buffer has room for all that its command writes: see `MAX_STATISTICS`.
        let status = unsafe {
            libc::ioctl(
                self.socket.as_raw_fd(),
                libc::SIOCETHTOOL as _,
                &mut request,
            )
        };
        (status == 0).then_some(())
    }
}
