//! Checks the checked-in bindings against the system's headers, using a C compiler.

use std::mem::{offset_of, size_of};

use cqtrace::internals::sys;

use crate::support::{World, is_available};

/// Each type's size and each listed field's offset, as pairs of a C expression and its value in
/// Rust.
macro_rules! layouts {
    ($($name:ident { $($field:ident $(= $c_field:literal)?),* })*) => {
        vec![$(
            (format!("sizeof(struct {})", stringify!($name)), size_of::<sys::$name>() as u64),
            $((
                format!("offsetof(struct {}, {})", stringify!($name), [$($c_field,)? stringify!($field)][0]),
                offset_of!(sys::$name, $field) as u64,
            ),)*
        )*]
    };
}

/// Every constant in the bindings, read from their source.
fn constants() -> Vec<(String, u64)> {
    let constant = |line: &str| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        let (_, value) = rest.split_once("= ")?;
        let value: i128 = value.trim_end_matches(';').parse().ok()?;
        Some((name.to_owned(), value as u64))
    };
    include_str!("../../src/sys/generated/types.rs")
        .lines()
        .filter_map(constant)
        .collect()
}

#[test]
fn sizes_offsets_and_constants_match_the_headers() {
    if !is_available("cc", crate::support::on_path("cc"))
        || !is_available(
            "librdmacm-dev",
            std::fs::exists("/usr/include/rdma/rdma_cma.h").unwrap(),
        )
    {
        return;
    }
    let mut expected = layouts! {
        verbs_context { query_rt_values, create_cq_ex, query_device_ex, post_srq_ops, get_srq_num, create_srq_ex, open_xrcd, close_xrcd, alloc_td, dealloc_td, alloc_parent_domain, sz, context }
        ibv_context { device, ops, async_fd, num_comp_vectors, abi_compat }
        ibv_context_ops { poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv }
        ibv_device { transport_type, name, ibdev_path }
        ibv_device_attr { fw_ver, vendor_id, max_qp, max_qp_wr, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq, max_srq_wr, phys_port_cnt }
        ibv_device_attr_ex { completion_timestamp_mask, hca_core_clock, tm_caps }
        ibv_port_attr { state, active_mtu, max_msg_sz, active_width, active_speed, link_layer }
        ibv_values_ex { comp_mask, raw_clock }
        ibv_cq { context, channel, cqe }
        ibv_cq_ex {
            status, wr_id, start_poll, next_poll, end_poll, read_opcode, read_vendor_err, read_byte_len, read_imm_data,
            read_qp_num, read_src_qp, read_wc_flags, read_slid, read_sl, read_dlid_path_bits, read_completion_ts,
            read_cvlan, read_flow_tag, read_tm_info, read_completion_wallclock_ns
        }
        ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, wc_flags, comp_mask, flags }
        ibv_wc { wr_id, status, opcode, vendor_err, byte_len, __bindgen_anon_1 = "imm_data", qp_num, src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits }
        ibv_wc_tm_info { tag }
        ibv_mr { lkey, rkey }
        ibv_qp { qp_num }
        ibv_srq { context }
        ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type }
        ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, qp_type, comp_mask, pd, xrcd }
        ibv_srq_init_attr_ex { attr, comp_mask, srq_type, pd, xrcd, cq, tm_cap }
        ibv_sge { addr, length, lkey }
        ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, __bindgen_anon_1 = "imm_data", wr, qp_type }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_ops_wr { wr_id, opcode, flags, tm }
        ibv_tmh { opcode, tag }
        ibv_ah_attr { grh, dlid, port_num }
        rdma_cm_id { verbs, qp, route, port_num, qp_type }
        rdma_addr { __bindgen_anon_1 = "src_addr", __bindgen_anon_2 = "dst_addr", addr }
        rdma_cm_event { id, listen_id, event, status, param }
        rdma_conn_param { private_data, private_data_len, responder_resources, initiator_depth, retry_count, rnr_retry_count, qp_num }
        rdma_ud_param { ah_attr, qp_num, qkey }
        rdma_addrinfo { ai_flags, ai_qp_type, ai_port_space, ai_src_len, ai_dst_len, ai_src_addr, ai_dst_addr }
    };
    assert!(constants().len() > 400);
    expected.extend(constants());
    let statuses = (0..24).map(|code| {
        (
            format!("IBV_WC_{}", cqtrace::internals::WcStatus(code).name()),
            code.into(),
        )
    });
    expected.extend(statuses);

    let includes = [
        "stddef.h",
        "infiniband/verbs.h",
        "infiniband/mlx5dv.h",
        "infiniband/tm_types.h",
        "rdma/rdma_cma.h",
    ]
    .map(|name| format!("#include <{name}>\n"));
    let check = |(expression, value): &(String, u64)| {
        format!(
            "_Static_assert((unsigned long long)({expression}) == {value}ULL, \"{expression}\");\n"
        )
    };
    let world = World::emulated();
    std::fs::write(
        world.path("layout.c"),
        includes.concat() + &expected.iter().map(check).collect::<String>(),
    )
    .unwrap();
    world.command("cc -fsyntax-only layout.c").run().succeeds();
}
