//! The port's GID and P_Key tables.

use std::net::Ipv6Addr;

use crate::scenario::passes;
use crate::support::by_hand::*;
use crate::support::*;
use crate::sys::*;

const ENTRY_BYTES: usize = size_of::<ibv_gid_entry>();

fn gid_table(max_entries: usize) -> Result<Vec<(u32, ibv_gid_type, Ipv6Addr)>, isize> {
    let mut entries = vec![ibv_gid_entry::default(); max_entries];
    let count = exported!(_ibv_query_gid_table(open_device(), entries.as_mut_ptr(), max_entries, 0u32, ENTRY_BYTES) -> isize);
    entries.truncate(usize::try_from(count).map_err(|_| count)?);
    let fields = |entry: ibv_gid_entry| (entry.gid_index, entry.gid_type, c!(entry.gid.raw).into());
    Ok(entries.into_iter().map(fields).collect())
}

#[test]
fn a_roce_table_has_both_versions_and_holes() {
    passes("mlx5-roce SUBNET=3", || {
        let table = gid_table(16).unwrap();
        let (v1, v2) = (IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2);
        let places = Vec::from_iter(table.iter().map(|entry| (entry.0, entry.1)));
        assert_eq!(
            places,
            [(0, v1), (1, v2), (2, v1), (3, v2), (6, v1), (7, v2)]
        );
        assert!(table[1].2.is_unicast_link_local() && table[5].2.is_unique_local());
        assert_eq!(table[3].2.to_ipv4_mapped().unwrap().octets()[..2], [10, 3]);
        assert_eq!(gid_table(5), Err(-libc::EINVAL as isize));

        let context = open_device();
        assert!(query_gid(context, 4).is_unspecified());
        let mut entry = ibv_gid_entry::default();
        let statuses = [3u32, 4, 999].map(|index| {
            exported!(_ibv_query_gid_ex(context, 1u32, index, &raw mut entry, 0u32, ENTRY_BYTES) -> i32)
        });
        assert_eq!(statuses, [0, libc::ENODATA, libc::EINVAL]);
    });
    passes("irdma GIDS=none,none,ipv4", || {
        let [(index, gid_type, _)] = gid_table(16).unwrap()[..] else {
            panic!("one GID")
        };
        assert_eq!((index, gid_type), (2, IBV_GID_TYPE_ROCE_V2));
    });
}

#[test]
fn pkeys_are_in_network_byte_order() {
    passes("", || {
        let context = open_device();
        let mut pkey = [0u8; 2];
        assert_eq!(
            exported!(ibv_query_pkey(context, 1u8, 1i32, &raw mut pkey) -> i32),
            0
        );
        assert_eq!(pkey, [0x80, 0x01]);
        let index = |pkey: u16| exported!(ibv_get_pkey_index(context, 1u8, pkey.to_be()) -> i32);
        assert_eq!([0xffff, 0x8001, 0x8009].map(index), [0, 1, -1]);
    });
}

#[test]
fn a_port_can_require_a_grh() {
    passes("GRH_REQUIRED=1", || {
        let endpoint = Endpoint::unconnected(UD);
        assert_eq!(query_port(endpoint.context()).flags, 1);
        assert!(c!(ibv_create_ah(endpoint.pd, &mut endpoint.address(None))).is_null());
        assert_eq!(errno(), libc::EINVAL);
        assert!(!c!(ibv_create_ah(endpoint.pd, &mut endpoint.address(Some(0)))).is_null());
    });
}
