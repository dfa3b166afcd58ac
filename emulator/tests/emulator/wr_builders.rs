//! The `ibv_wr_*` functions.

use crate::scenario::{aborts, passes};
use crate::support::*;
use crate::sys::*;

/// Calls one of an extended QP's functions.
macro_rules! wr {
    ($qp:expr, $function:ident($($argument:expr),*)) => { c!((*$qp).$function.unwrap()($qp $(, $argument)*)) };
}

/// A client whose QP asks for `operations`, and its server.
fn extended_pair(operations: u32) -> Result<(*mut ibv_qp_ex, Endpoint, Endpoint), i32> {
    let listener = Id::listening(RC);
    let id = Id::new(RC).resolve(RC);
    let mut client = Endpoint::without_qp(id, RC);
    let ibv_qp_init_attr {
        send_cq,
        recv_cq,
        cap,
        qp_type,
        ..
    } = client.qp_attributes(IBV_QPT_RC, RC);
    let mut attr = ibv_qp_init_attr_ex {
        send_cq,
        recv_cq,
        cap,
        qp_type,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: client.pd,
        send_ops_flags: operations.into(),
        ..Default::default()
    };
    if c!(rdma_create_qp_ex(id.0, &mut attr)) != 0 {
        return Err(errno());
    }
    client.qp = id.raw().qp;
    assert_eq!(id.connect(RC, b""), 0);
    let server = Endpoint::accepting(listener, RC);
    Ok((
        to_extended(client),
        client.established(),
        server.established(),
    ))
}

fn to_extended(endpoint: Endpoint) -> *mut ibv_qp_ex {
    exported!(ibv_qp_to_qp_ex(endpoint.qp) -> *mut ibv_qp_ex)
}

fn add_inline_send(qp: *mut ibv_qp_ex, wr_id: u64, bytes: &[u8]) {
    c!((*qp).wr_id = wr_id);
    c!((*qp).wr_flags = IBV_SEND_SIGNALED);
    wr!(qp, wr_send());
    wr!(
        qp,
        wr_set_inline_data(bytes.as_ptr().cast_mut().cast(), bytes.len())
    );
}

#[test]
fn a_batch_is_posted_in_order_at_its_end() {
    passes("", || {
        let operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        let (qp, client, server) = extended_pair(operations).unwrap();
        assert!(to_extended(server).is_null());
        server.post_receives(1, 64);
        server.store(64, &40u64.to_ne_bytes());
        let mut bytes = *b"hello";
        wr!(qp, wr_start());
        add_inline_send(qp, 1, &bytes);
        // The setter has already copied the data.
        std::hint::black_box(&mut bytes).fill(0);
        c!((*qp).wr_id = 2);
        let (local, remote) = (client.sge(0, 8), server.sge(64, 8));
        wr!(qp, wr_atomic_fetch_add(remote.lkey, remote.addr, 2));
        wr!(qp, wr_set_sge(local.lkey, local.addr, 8));
        assert_eq!(server.load(0, 5), [0; 5]);
        assert_eq!(wr!(qp, wr_complete()), 0);

        assert_eq!([(); 2].map(|()| client.send_cq.next().wr_id), [1, 2]);
        assert_eq!(server.load(0, 5), b"hello");
        assert_eq!(client.load(0, 8), 40u64.to_ne_bytes());
        assert_eq!(server.load(64, 8), 42u64.to_ne_bytes());
    });
}

#[test]
fn an_aborted_or_refused_batch_posts_nothing() {
    passes("", || {
        let (qp, client, server) = extended_pair(IBV_QP_EX_WITH_SEND).unwrap();
        server.post_receives(32, 64);
        let build = |lens: &[usize]| {
            wr!(qp, wr_start());
            lens.iter()
                .for_each(|&len| add_inline_send(qp, len as u64, &vec![0; len]));
        };
        build(&[1]);
        wr!(qp, wr_abort());
        // The QP has 64 inline bytes and 32 WRs.
        for refused in [&[2, 65][..], &[3; 33]] {
            build(refused);
            assert_eq!(wr!(qp, wr_complete()), libc::ENOMEM);
        }
        build(&[4; 32]);
        assert_eq!(wr!(qp, wr_complete()), 0);
        assert_eq!(
            (client.send_cq.next().wr_id, server.recv_cq.next().byte_len),
            (4, 4)
        );
    });
}

#[test]
fn a_missing_operation_is_refused_when_the_qp_is_created() {
    for (profile, operation) in [
        ("irdma", IBV_QP_EX_WITH_SEND),
        ("mlx4", IBV_QP_EX_WITH_SEND),
        ("mlx5", IBV_QP_EX_WITH_TSO),
    ] {
        passes(profile, || {
            assert_eq!(extended_pair(operation).err(), Some(libc::EOPNOTSUPP))
        });
    }
}

#[test]
fn calls_out_of_order_abort() {
    let sends = || extended_pair(IBV_QP_EX_WITH_SEND).unwrap();
    aborts("", "without wr_start", || {
        add_inline_send(sends().0, 1, b"")
    });
    aborts("", "without its data", || {
        let (qp, ..) = sends();
        wr!(qp, wr_start());
        wr!(qp, wr_send());
        wr!(qp, wr_complete());
    });
    aborts("", "deadlocks", || {
        let (qp, client, _) = sends();
        wr!(qp, wr_start());
        client.send(1, b"");
    });
}
