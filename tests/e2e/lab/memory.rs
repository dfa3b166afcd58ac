//! Huge pages from a real kernel, and the stand-in GPUs under a real driver.

use super::{lab, shell};
use crate::emulated::gpus::{CUDA, GpuWorld};
use crate::support::{Trace, eventually};

#[test]
#[ignore = "needs the lab"]
fn huge_pages_are_used_and_given_back_and_a_shortage_names_the_sysctl() {
    let world = lab();
    let reserve = |pages| shell(&world, &format!("echo {pages} > /proc/sys/vm/nr_hugepages"));
    let free = || {
        let count = shell(
            &world,
            "awk '/^HugePages_Free/ { printf $2 }' /proc/meminfo",
        );
        count.parse::<u32>().unwrap()
    };
    let server = world.serve("");
    let flags = "--memory hugepages --peer-memory hugepages -S 1000 --verify";

    reserve(1);
    world.client(&server, flags).run().exits(1).says(&[
        "on the server",
        "too few huge pages are free: the buffers need 2 of 2 MiB",
        "sysctl vm.nr_hugepages=3",
    ]);

    reserve(5);
    let trace = world.run(&server, &format!("{flags} -C 20"));
    trace.assert_complete(Trace::BOTH_WAYS, 1, 20);
    eventually("the pages to be free", || (free() == 5).then_some(()));
    let mut client = world
        .client(
            &server,
            &format!("{flags} --duration 1h --rate 10 --wait event"),
        )
        .spawn();
    client.wait_until_polling();
    assert_eq!(free(), 1, "each end has a source and a sink");
    drop(client);
    eventually("the pages to be free", || (free() == 5).then_some(()));
    reserve(0);
}

#[test]
#[ignore = "needs the lab"]
fn a_software_device_refuses_dma_buf_and_moves_a_stand_in_gpus_data_by_address() {
    let gpus = GpuWorld::with(lab(), CUDA);
    let ordinary = "STAND_IN_GPU_ORDINARY_PAGES=1";
    let server = gpus.serve("--gpus cuda:1", ordinary);
    for op in ["send", "write", "read"] {
        let flags = format!(
            "--op {op} --memory cuda:0 --peer-memory cuda:1 -S 5000 -c 2 -C 20 --verify --wait event"
        );
        gpus.client(&server, &flags, ordinary).run().succeeds();
        let trace = gpus.0.trace();
        assert_eq!(trace.summary("client", "tx")["messages"], 40);
        for side in ["client", "server"] {
            assert_eq!(trace.json[side]["gpu_registration"], "peermem");
        }
    }
    // The kernel cannot pin memory that the CPU cannot touch, as it cannot pin a real GPU's.
    gpus.client(&server, "--memory cuda:0", "")
        .run()
        .exits(1)
        .says(&[
            "by dma-buf, ibv_reg_dmabuf_mr failed",
            "by peermem, ibv_reg_mr failed: Bad address",
            "needs a real NIC",
        ]);
}
