//! Memory that the NIC can reach and the CPU cannot.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use crate::scenario::{dies, passes, reports};
use crate::support::*;
use crate::sys::*;

const ALL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;
/// Where the MRs start in the file: past the first page of any size, and not on a boundary.
const OFFSET: u64 = (1 << 16) + 8;
const FILE_BYTES: u64 = 1 << 18;

struct Gpu {
    file: File,
    /// The address of `OFFSET`.
    pointer: u64,
}

impl Gpu {
    fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(FILE_BYTES).unwrap();
        let fd = file.as_raw_fd();
        let start = c!(libc::mmap(
            null_mut(),
            FILE_BYTES as usize,
            libc::PROT_NONE,
            libc::MAP_SHARED,
            fd,
            0
        ));
        Self {
            file,
            pointer: start as u64 + OFFSET,
        }
    }

    fn dmabuf(&self, endpoint: Endpoint) -> ibv_sge {
        self.sge(
            register(
                endpoint,
                OFFSET,
                4096,
                self.pointer,
                self.file.as_raw_fd(),
                ALL_ACCESS,
            )
            .unwrap(),
        )
    }

    fn peermem(&self, endpoint: Endpoint) -> Result<ibv_sge, i32> {
        let mr = c!(ibv_reg_mr(
            endpoint.pd,
            self.pointer as _,
            4096,
            ALL_ACCESS as i32
        ));
        key(mr).map(|key| self.sge(key))
    }

    fn sge(&self, lkey: u32) -> ibv_sge {
        ibv_sge {
            addr: self.pointer,
            length: 8,
            lkey,
        }
    }

    fn load(&self) -> [u8; 8] {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, OFFSET).unwrap();
        bytes
    }
}

fn key(mr: *mut ibv_mr) -> Result<u32, i32> {
    c!(mr.as_ref()).map(|mr| mr.lkey).ok_or_else(errno)
}

fn register(
    endpoint: Endpoint,
    offset: u64,
    len: u64,
    iova: u64,
    fd: i32,
    access: u32,
) -> Result<u32, i32> {
    key(exported!(ibv_reg_dmabuf_mr(endpoint.pd, offset, len, iova, fd, access) -> *mut ibv_mr))
}

fn rdma(endpoint: Endpoint, opcode: ibv_wr_opcode, local: ibv_sge, remote: ibv_sge) {
    endpoint.post(1, &[local], |wr| {
        wr.opcode = opcode;
        wr.wr.rdma.remote_addr = remote.addr;
        wr.wr.rdma.rkey = remote.lkey;
    });
    assert_eq!(endpoint.send_cq.next_status(), (1, IBV_WC_SUCCESS));
}

/// Moves bytes into and out of `sge` by each kind of DMA.
fn move_bytes(register: impl Fn(&Gpu, Endpoint) -> ibv_sge) {
    c!(std::env::set_var("MLX5_SCATTER_TO_CQE", "0"));
    let (gpu, (client, server)) = (Gpu::new(), pair(RC));
    let sge = register(&gpu, server);
    server.post_receive(1, &[sge]);
    client.send(1, b"received");
    assert_eq!(
        [client.send_cq, server.recv_cq].map(Cq::next_status),
        [(1, IBV_WC_SUCCESS); 2]
    );
    assert_eq!(&gpu.load(), b"received");
    rdma(client, IBV_WR_RDMA_READ, client.sge(0, 8), sge);
    assert_eq!(client.load(0, 8), b"received");

    client.store(0, b"written!read it!");
    rdma(client, IBV_WR_RDMA_WRITE, client.sge(0, 8), sge);
    assert_eq!(&gpu.load(), b"written!");
    rdma(server, IBV_WR_RDMA_READ, sge, client.sge(8, 8));
    assert_eq!(&gpu.load(), b"read it!");
    rdma(server, IBV_WR_RDMA_WRITE, sge, client.sge(16, 8));
    assert_eq!(client.load(16, 8), b"read it!");
}

#[test]
fn data_goes_through_a_dma_buf() {
    for profile in [
        "mlx5 CALLS=1",
        "irdma CALLS=1",
        "bnxt-re CALLS=1",
        "mana CALLS=1",
    ] {
        reports(profile, "kind=dmabuf", || move_bytes(Gpu::dmabuf));
    }
}

#[test]
fn plain_registration_needs_the_peer_memory_module() {
    passes("", || {
        assert_eq!(Gpu::new().peermem(pair(RC).0).err(), Some(libc::EFAULT))
    });
    reports("PEERMEM=1 CALLS=1", "kind=peermem", || {
        move_bytes(|gpu, endpoint| gpu.peermem(endpoint).unwrap())
    });
}

#[test]
fn nccls_probe_tells_whether_dma_bufs_work() {
    for (settings, errno) in [
        ("mlx5", libc::EBADF),
        ("mlx4", libc::EOPNOTSUPP),
        ("hns", libc::EOPNOTSUPP),
        ("DMABUF=0", libc::EOPNOTSUPP),
    ] {
        passes(settings, || {
            assert_eq!(register(pair(RC).0, 0, 0, 0, -1, 0), Err(errno))
        });
    }
}

#[test]
fn a_dma_bufs_range_and_flags_are_checked() {
    passes("", || {
        let (gpu, (endpoint, _)) = (Gpu::new(), pair(RC));
        let refusal = |offset, len, iova, access| {
            register(endpoint, offset, len, iova, gpu.file.as_raw_fd(), access).err()
        };
        assert_eq!(
            refusal(8, FILE_BYTES - 8, 8, IBV_ACCESS_RELAXED_ORDERING),
            None
        );
        assert_eq!(refusal(8, FILE_BYTES - 7, 8, 0), Some(libc::EINVAL));
        assert_eq!(refusal(8, 64, 0, 0), Some(libc::EINVAL));
        assert_eq!(refusal(0, 64, 0, IBV_ACCESS_MW_BIND), Some(libc::EINVAL));
    });
}

#[test]
fn an_inline_send_from_device_memory_crashes() {
    dies("irdma", libc::SIGSEGV, || {
        let (client, _) = pair(RC);
        client.post(1, &[Gpu::new().dmabuf(client)], |wr| {
            wr.send_flags |= IBV_SEND_INLINE
        });
    });
}

#[test]
fn mlx5_copies_up_to_32_bytes_out_of_the_cqe() {
    let receive = |len| {
        let (client, server) = pair(RC);
        server.post_receive(
            1,
            &[ibv_sge {
                length: 64,
                ..Gpu::new().dmabuf(server)
            }],
        );
        client.send(1, &[7; 64][..len]);
        server.recv_cq.next();
    };
    dies("mlx5", libc::SIGSEGV, || receive(32));
    passes("mlx5", || receive(33));
    passes("irdma", || receive(32));
    dies("mlx5", libc::SIGSEGV, || {
        let (client, server) = pair(RC);
        rdma(
            client,
            IBV_WR_RDMA_READ,
            Gpu::new().dmabuf(client),
            server.sge(0, 8),
        );
    });
}
