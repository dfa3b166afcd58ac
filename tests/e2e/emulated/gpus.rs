//! Buffers in GPUs, with the stand-in drivers of `tests/stand-in-gpu`, whose memory the CPU cannot touch.

use std::os::unix::fs::{MetadataExt, symlink};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Command, Server, Trace, World, eventually, has_tool, in_each_case};

pub const CUDA: &[&str] = &["libcuda.so.1"];
pub const ROCM: &[&str] = &["libamdhip64.so", "libhsa-runtime64.so.1"];
const NOTHING_HELD: &str = "holding allocations=0 contexts=0";

/// A world whose programs can be given the stand-in drivers.
pub struct GpuWorld(pub World);

impl GpuWorld {
    /// The stand-in is installed under each of these names.
    pub fn with(world: World, libraries: &[&str]) -> Self {
        let stand_in = std::env::current_exe()
            .unwrap()
            .with_file_name("libstand_in_gpu.so");
        std::fs::create_dir(world.path("lib")).unwrap();
        for name in libraries {
            symlink(&stand_in, world.path("lib").join(name)).unwrap();
        }
        Self(world)
    }

    fn new() -> Self {
        Self::with(World::emulated(), &[CUDA, ROCM].concat())
    }

    /// `settings` are variables such as `STAND_IN_GPU_NO_DMABUF=1`. The driver's log is the file `log`.
    pub fn equip(&self, command: Command, log: &str, settings: &str) -> Command {
        let command = command
            .env("LD_LIBRARY_PATH", self.0.path("lib"))
            .env("STAND_IN_GPU_LOG", self.0.path(log));
        (settings.split_whitespace()).fold(command, |command, setting| {
            let (name, value) = setting.split_once('=').unwrap();
            command.env(name, value)
        })
    }

    pub fn serve(&self, flags: &str, settings: &str) -> Server {
        Server::start(self.equip(self.0.server(flags), "server", settings))
    }

    pub fn client(&self, server: &Server, flags: &str, settings: &str) -> Command {
        self.equip(self.0.client(server, flags), "client", settings)
    }

    /// The lines of a log that start with this.
    fn lines(&self, log: &str, start: &str) -> Vec<String> {
        let text = std::fs::read_to_string(self.0.path(log)).unwrap_or_default();
        let lines = text.lines().filter(|line| line.starts_with(start));
        lines.map(str::to_owned).collect()
    }

    pub fn holds_nothing(&self, log: &str) -> bool {
        self.lines(log, "holding").last().unwrap() == NOTHING_HELD
    }
}

fn gpu_keys(trace: &Trace, side: &str) -> Value {
    json!([
        trace.json[side]["gpu"],
        trace.json[side]["gpu_registration"]
    ])
}

#[test]
fn the_stand_ins_memory_crashes_a_program_that_touches_it() {
    if !has_tool("python3") {
        return;
    }
    let gpus = GpuWorld::new();
    let script = "import ctypes as c; p = c.c_void_p(); \
                  assert c.CDLL('libamdhip64.so').hipMalloc(c.byref(p), c.c_size_t(65536)) == 0; \
                  print('allocated', flush=True); print(c.string_at(p, 1))";
    let touch = |settings| {
        gpus.equip(gpus.0.command("python3 -c").arg(script), "log", settings)
            .run()
    };
    let crashed = touch("");
    assert_eq!(
        (crashed.status, crashed.stdout.as_str()),
        (None, "allocated\n")
    );
    touch("STAND_IN_GPU_ORDINARY_PAGES=1")
        .succeeds()
        .prints(&["\\xa5"]);
}

#[test]
fn every_operation_is_verified_in_gpu_memory_which_is_zeroed_and_then_freed() {
    // Messages of up to 32 bytes would be inline and be scattered to the CQE. The largest takes two copies.
    let cases = [
        "--op send -S 20 --pattern pingpong",
        "--op send -S 0",
        "--op send -S 20 --srq",
        "--op send -S 20 --transport ud",
        "--op send-imm -S 20 --transport xrc",
        "--op write -S 1100k --pattern stream",
        "--op write-imm -S 20 --pattern pingpong",
        "--op read -S 20",
        "--op fetch-add",
        "--op cmp-swap --threads 2",
    ];
    in_each_case(
        World::emulated().bed,
        &[("cuda:1", "rocm:1"), ("rocm:0", "cuda:0")],
        |(ours, theirs)| {
            let gpus = GpuWorld::new();
            let server = gpus.serve(&format!("--gpus {theirs}"), "");
            for case in cases {
                let flags = format!(
                    "{case} --memory {ours} --peer-memory {theirs} --verify -c 2 -C 12 --depth 2 --wait event"
                );
                gpus.client(&server, &flags, "").run().succeeds();
                let trace = gpus.0.trace();
                assert_eq!(trace.summary("client", "tx")["messages"], 24, "{case}");
                for side in ["client", "server"] {
                    assert_eq!(trace.json[side]["gpu_registration"], "dma-buf", "{case}");
                }
                assert!(gpus.holds_nothing("client"), "{case}");
                eventually("the server to free the GPU", || {
                    gpus.holds_nothing("server").then_some(())
                });
            }
            for (log, gpu) in [("client", ours), ("server", theirs)] {
                let allocations = gpus.lines(log, "allocate").len();
                assert!(allocations > cases.len());
                assert_eq!(
                    gpus.lines(log, &format!("allocate gpu={gpu} ")).len(),
                    allocations
                );
                assert_eq!(gpus.lines(log, "export zeroed=true").len(), allocations);
                let synchronous = if gpu.starts_with("cuda") {
                    allocations
                } else {
                    0
                };
                assert_eq!(gpus.lines(log, "sync_memops value=1").len(), synchronous);
            }
        },
    );
}

#[test]
fn each_end_names_its_gpu_and_the_registration_that_worked() {
    let gpus = GpuWorld::new();
    let server = gpus.serve(
        "--gpus cuda:1",
        "EMULATED_NIC_DMABUF=0 EMULATED_NIC_PEERMEM=1",
    );
    let rocm = "Stand-in ROCm GPU at 0000:03:00.0";
    let integrated = "Stand-in CUDA GPU at 0000:03:00.0, integrated, so in pinned host memory";
    for (memory, settings, expected) in [
        ("host", "", json!([null, null])),
        ("rocm:0", "EMULATED_NIC_PEERMEM=1", json!([rocm, "dma-buf"])),
        (
            "rocm:0",
            "EMULATED_NIC_PEERMEM=1 STAND_IN_GPU_NO_DMABUF=1",
            json!([rocm, "peermem"]),
        ),
        (
            "cuda:0",
            "STAND_IN_GPU_INTEGRATED=1 EMULATED_NIC_DMABUF=0",
            json!([integrated, null]),
        ),
    ] {
        let flags = format!("--memory {memory} --peer-memory cuda:1 -S 8 -C 5 --verify");
        gpus.client(&server, &flags, settings).run().succeeds();
        let trace = gpus.0.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
        assert_eq!(gpu_keys(&trace, "client"), expected);
        assert_eq!(
            gpu_keys(&trace, "server"),
            json!(["Stand-in CUDA GPU at 0000:8a:00.0", "peermem"])
        );
    }
}

#[test]
fn loopback_and_tcp_runs_can_use_gpus() {
    let gpus = GpuWorld::new();
    let flags = "--memory cuda:0 --peer-memory cuda:1 -S 8 -C 5 --verify";
    let server = gpus.serve("--tcp --gpus cuda:1", "");
    for command in [
        gpus.equip(
            gpus.0
                .cqtrace(&format!("run --loopback --csv t.csv {flags}")),
            "client",
            "",
        ),
        gpus.client(&server, &format!("--connect tcp {flags}"), ""),
    ] {
        command.run().succeeds();
        let trace = gpus.0.trace();
        trace.assert_complete(Trace::BOTH_WAYS, 1, 5);
        assert_eq!(trace.json["server"]["gpu_registration"], "dma-buf");
    }
}

#[test]
fn when_neither_registration_works_one_error_has_both_causes_and_remedies() {
    let gpus = GpuWorld::new();
    // A device without this folder is a software one, which has another remedy.
    std::fs::create_dir_all(gpus.0.path("nic/device")).unwrap();
    let server = gpus.serve("", "");
    let fail = |settings| {
        let client = gpus.client(&server, "--memory cuda:0", settings);
        client
            .nic("SYSFS", gpus.0.path("nic"))
            .run()
            .exits(1)
            .says(&[
                "emulated_mlx5 cannot register 4 KiB of cuda:0's memory",
                "by peermem, ibv_reg_mr failed: Bad address",
                "for peermem, ",
            ])
    };
    fail("STAND_IN_GPU_NO_DMABUF=1")
        .says(&["by dma-buf, CUDA does not offer it", "open kernel module"]);
    fail("EMULATED_NIC_DMABUF=0").says(&[
        "by dma-buf, ibv_reg_dmabuf_mr failed",
        "a NIC whose driver takes it",
    ]);
    assert!(gpus.holds_nothing("client"));
}

#[test]
fn a_server_offers_only_its_gpus_and_within_its_limits() {
    let gpus = GpuWorld::new();
    let refused = |server, flags| gpus.client(server, flags, "").run().exits(1);
    let plain = gpus.serve("", "");
    refused(&plain, "--peer-memory cuda:0").says(&["offers no GPU", "serve --gpus cuda:0"]);
    let server = gpus.serve("--gpus cuda:1,rocm:0 --max-memory 32m", "");
    refused(&server, "--peer-memory cuda:0").says(&["cuda:0 is not offered", "only cuda:1,rocm:0"]);
    refused(&server, "--peer-memory cuda:1 -S 64m -C 1").says(&["--max-memory"]);
    assert_eq!(gpus.lines("server", "allocate"), [""; 0]);
    assert!(gpus.holds_nothing("server"));
}

#[test]
fn a_gpu_that_cannot_be_used_is_refused_when_the_server_starts() {
    let gpus = GpuWorld::new();
    for (gpu, settings, cause) in [
        ("cuda:2", "", "there is no cuda:2: the driver sees 2 GPUs"),
        (
            "rocm:0",
            "STAND_IN_GPU_BUS_IDS=",
            "there is no rocm:0: the driver sees 0 GPUs",
        ),
        (
            "cuda:0",
            "STAND_IN_GPU_FAIL=cuInit:1",
            "cuInit failed with CUDA_ERROR_UNKNOWN",
        ),
    ] {
        let server = gpus.0.server(&format!("--gpus {gpu}"));
        gpus.equip(server, "server", settings)
            .run()
            .exits(1)
            .says(&[cause, "help: "]);
    }
}

#[test]
fn what_needs_the_cpu_to_touch_a_gpus_buffer_is_refused_by_name() {
    let world = World::emulated();
    for (flags, words) in [
        (
            "--memory cuda:0 --inline 64",
            ["--inline 64", "--memory cuda:0"],
        ),
        (
            "--peer-memory rocm:1 --op tagged",
            ["--op tagged", "--peer-memory rocm:1"],
        ),
        (
            "--peer-memory cuda:0 --op write --pattern pingpong",
            ["--peer-memory cuda:0", "--op write-imm"],
        ),
    ] {
        world
            .cqtrace(&format!("run --loopback {flags}"))
            .run()
            .exits(2)
            .says(&words);
    }
}

#[test]
fn verify_waits_for_data_that_follows_its_completion_and_still_finds_corruption() {
    let gpus = GpuWorld::new();
    let late = "STAND_IN_GPU_LATE_DATA=1";
    let server = gpus.serve("--gpus rocm:0", late);
    for (op, finding) in [
        ("send", "differs at offset 5"),
        ("read", "differs at offset 5"),
        ("fetch-add", "the atomic returned"),
    ] {
        let flags = format!(
            "--op {op} --memory cuda:0 --peer-memory rocm:0 --pattern stream --verify -C 200"
        );
        let client = || gpus.client(&server, &flags, late);
        client().run().succeeds();
        let corrupted = client().nic("FAULT", "corrupt=100:offset=5").run();
        corrupted.exits(1).says(&[finding]);
    }
}

#[test]
fn a_failed_driver_call_is_the_runs_error_and_nothing_stays_allocated() {
    let cases = [
        (
            "cuda:0",
            "cuMemsetD8_v2:2",
            "cannot allocate 64 KiB of buffers in cuda:0: cuMemsetD8 failed",
        ),
        (
            "cuda:0",
            "cuMemcpyHtoD_v2:1",
            "cannot copy to cuda:0: cuMemcpyHtoD failed",
        ),
        (
            "cuda:0",
            "cuMemcpyHtoD_v2:9",
            "cannot copy to cuda:0: cuMemcpyHtoD failed",
        ),
        (
            "cuda:0",
            "cuMemcpyDtoH_v2:9",
            "cannot copy from cuda:0: cuMemcpyDtoH failed",
        ),
        (
            "rocm:0",
            "hipMemcpy:9",
            "hipMemcpy failed with hipErrorUnknown",
        ),
        (
            "rocm:0 -S 300m --depth 1 --rx-depth 1",
            "none:1",
            "hipMalloc failed with hipErrorOutOfMemory",
        ),
    ];
    let gpus = GpuWorld::new();
    let server = gpus.serve("", "");
    for (memory, call, cause) in cases {
        let pattern = if call == "none:1" {
            "stream"
        } else {
            "exchange"
        };
        let flags = format!("--memory {memory} --pattern {pattern} --verify -C 20");
        let failed = gpus
            .client(&server, &flags, &format!("STAND_IN_GPU_FAIL={call}"))
            .run();
        failed.exits(1).says(&[cause, "help: "]);
        assert!(gpus.holds_nothing("client"), "{call}");
    }
}

#[test]
fn a_slow_driver_is_not_taken_for_a_frozen_peer() {
    let gpus = GpuWorld::new();
    let server = gpus.serve("", "");
    let flags = "--memory cuda:0 --timeout 1s --wait event";
    gpus.client(&server, flags, "STAND_IN_GPU_SLOW=cuInit:2500")
        .run()
        .succeeds();
}

#[test]
fn ctrl_c_ends_the_wait_for_a_driver_that_does_not_answer() {
    let gpus = GpuWorld::new();
    let server = gpus.serve("", "");
    let client = gpus
        .client(
            &server,
            "--memory cuda:0",
            "STAND_IN_GPU_SLOW=cuMemAlloc_v2:3600000",
        )
        .spawn();
    eventually("the GPU to be open", || {
        gpus.lines("client", "holding").pop()
    });
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
}

#[test]
fn a_gpus_buffers_are_not_locked_memory() {
    let gpus = GpuWorld::new();
    let server = gpus.serve("", "");
    // Root is exempt from RLIMIT_MEMLOCK unless it drops CAP_IPC_LOCK.
    let drop_capability = match std::fs::metadata("/proc/self").unwrap().uid() {
        0 => "setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock",
        _ => "",
    };
    let run = |memory| {
        let command = gpus.0.command(&format!(
            "{drop_capability} prlimit --memlock=4194304 cqtrace run 127.0.0.1 -p {} \
             -S 8m -C 2 --pattern stream --memory {memory}",
            server.port
        ));
        gpus.equip(command, "client", "EMULATED_NIC_MEMLOCK=1")
            .run()
    };
    run("host").exits(1).says(&["RLIMIT_MEMLOCK"]);
    run("cuda:0").succeeds();
}

#[test]
fn a_gpu_run_leaves_scatter_to_cqe_as_it_was_for_the_servers_other_runs() {
    for (settings, afterwards) in [("", 1), ("MLX5_SCATTER_TO_CQE=0", 0)] {
        let gpus = GpuWorld::new();
        let server = gpus.serve("--once --gpus cuda:0", settings);
        let flags = "--peer-memory cuda:0 --pattern stream -S 8";
        gpus.client(&server, flags, "").run().succeeds();
        server.process.finish().succeeds();
        let expected = format!("free MLX5_SCATTER_TO_CQE={afterwards}");
        assert_eq!(gpus.lines("server", "free"), [expected]);
    }
}

#[test]
fn perftests_flags_choose_a_gpu_by_its_address_and_an_mr_for_each_qp() {
    for program in ["ib_write_bw -s 8", "ib_send_bw -s 8", "ib_atomic_bw"] {
        let gpus = GpuWorld::new();
        // With -R, the port is one of this world's own fabric.
        let end = |side: &str, flags| {
            let line = format!("{program} -R -q 3 -n 200 --mr_per_qp {flags}");
            let command = gpus.0.cqtrace(&line).nic("LOG", gpus.0.path(side));
            gpus.equip(command, side, "EMULATED_NIC_CALLS=1")
        };
        let server = end("server", "--use_rocm 0").spawn();
        end("client", "--use_cuda_bus_id 0000:8a:00.0 127.0.0.1")
            .run()
            .succeeds();
        server.finish().succeeds();
        for (side, gpu) in [("client", "cuda:1"), ("server", "rocm:0")] {
            assert_eq!(gpus.lines(side, &format!("allocate gpu={gpu} ")).len(), 1);
            let mut mrs = gpus.lines(side, "emulated-nic: reg_mr ");
            mrs.retain(|mr| mr.contains("kind=dmabuf"));
            assert_eq!(mrs.len(), 3, "{program}");
        }
    }
    let gpus = GpuWorld::new();
    let missing = gpus
        .0
        .cqtrace("ib_write_bw -R --use_cuda_bus_id 0000:99:00.0 127.0.0.1");
    gpus.equip(missing, "client", "")
        .run()
        .exits(1)
        .says(&["no GPU at the PCI address 0000:99:00.0"]);
}
