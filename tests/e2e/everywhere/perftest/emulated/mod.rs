//! What needs the emulator's devices and faults, or would only be slow in the lab.

mod failures;

use nix::sys::signal::Signal;

use super::{Ends, sizes_and_iterations, table_rows};
use crate::emulated::gpus::{CUDA, GpuWorld, ROCM};
use crate::support::{Finished, World};

fn succeed(both: &str, client: &str, server: &str) -> [Finished; 2] {
    Ends::new(&World::emulated(), both, client, server).succeed()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= tolerance,
        "{found} is not {expected}"
    );
}

#[test]
fn each_program_prints_perftests_defaults_at_the_ends_where_perftest_does() {
    let cases = [
        ("ib_write_bw", "RDMA_Write BW Test", (65_536, 5000), true),
        ("ib_send_bw", "Send BW Test", (65_536, 1000), true),
        ("ib_read_bw", "RDMA_Read BW Test", (65_536, 1000), true),
        (
            "ib_atomic_bw",
            "Atomic FETCH_AND_ADD BW Test",
            (8, 1000),
            true,
        ),
        ("ib_write_lat", "RDMA_Write Latency Test", (2, 1000), true),
        ("ib_send_lat", "Send Latency Test", (2, 1000), true),
        ("ib_read_lat", "RDMA_Read Latency Test", (2, 1000), false),
        (
            "ib_atomic_lat",
            "Atomic FETCH_AND_ADD Latency Test",
            (8, 1000),
            false,
        ),
    ];
    for (program, title, row, server_has_row) in cases {
        let [client, server] = succeed(program, "", "")
            .map(|end| end.prints(&[title, "Device : emulated_mlx5", "local address: LID 0x"]));
        assert_eq!(sizes_and_iterations(&client.stdout), [row], "{program}");
        assert_eq!(
            sizes_and_iterations(&server.stdout),
            Vec::from_iter(server_has_row.then_some(row)),
            "{program}"
        );
        let lines: Vec<&str> = client.stdout.lines().rev().collect();
        assert!(
            lines[0].starts_with("-----") && lines[2].starts_with(" #bytes"),
            "{}",
            client.stdout
        );
        server.prints(&["* Waiting for client to connect... *"]);
    }
}

#[test]
fn options_reach_the_run_and_the_banner() {
    let cases = [
        (
            "ib_write_bw -q 3 -t 16 -Q 4 -I 64",
            r#"{"connections":3,"depth":16,"signal_every":4,"inline":64}"#,
            "CQ Moderation : 4",
        ),
        (
            "ib_write_bw -l 10 --mr_per_qp --perform_warm_up",
            r#"{"post_list":10,"signal_every":10,"mr_per_connection":true,"warmup":10}"#,
            "Post List BW",
        ),
        (
            "ib_write_bw -m 1024 -S 3 -u 18 -x 0 --tclass 96 --flow_label 0x77",
            r#"{"mtu":1024,"sl":3,"ack_timeout":18,"tos":96,"flow_label":119}"#,
            "GID index : 0",
        ),
        (
            "ib_write_bw -R -T 106 --disable_pcie_relaxed",
            r#"{"connect":"cm","tos":106,"relaxed_ordering":"off"}"#,
            "rdma_cm TOS : 106",
        ),
        (
            "ib_write_bw --write_with_imm -e -z",
            r#"{"op":"write-imm","wait":"event","connect":"cm"}"#,
            "Test with events",
        ),
        (
            "ib_write_bw -z -m 512",
            r#"{"connect":"tcp","mtu":512}"#,
            "Mtu : 512[B]",
        ),
        (
            "ib_write_bw --use_old_post_send",
            r#"{"datapath":"post-send"}"#,
            "ibv_wr* API : OFF",
        ),
        ("ib_write_bw", r#"{"datapath":"verbs"}"#, "ibv_wr* API : ON"),
        (
            "ib_read_bw -o 4 -b",
            r#"{"outstanding_reads":4,"pattern":"exchange"}"#,
            "Outstand reads : 4",
        ),
        (
            "ib_send_bw --use-srq -q 2 -r 20",
            r#"{"srq":true,"rx_depth":10}"#,
            "Using SRQ : ON",
        ),
        (
            "ib_send_bw -c XRC",
            r#"{"transport":"xrc"}"#,
            "Connection type : XRC",
        ),
        (
            "ib_send_lat -c UD --source_ip 127.0.0.1",
            r#"{"transport":"ud","pattern":"pingpong"}"#,
            "Max inline data : 188[B]",
        ),
        (
            "ib_atomic_bw -A CMP_AND_SWAP",
            r#"{"op":"cmp-swap"}"#,
            "Atomic CMP_AND_SWAP BW",
        ),
        (
            "ib_send_bw --rate_limit 5000 --rate_units p --rate_limit_type SW --burst_size 10",
            r#"{"rate":5000.0,"burst":10}"#,
            "Send BW",
        ),
    ];
    for (line, expected, in_banner) in cases {
        let world = World::emulated();
        for end in Ends::new(&world, &format!("{line} -s 8 -n 50"), "--json t.json", "").succeed() {
            end.prints(&[in_banner]);
        }
        let plan = &world.json_file("t.json")["plan"];
        let expected: serde_json::Map<_, _> = serde_json::from_str(expected).unwrap();
        for (key, value) in &expected {
            assert_eq!(&plan[key], value, "{line}: {key}");
        }
    }
}

#[test]
fn bandwidth_can_be_recomputed_from_the_trace_and_both_directions_add_up() {
    let world = World::emulated();
    let line = "ib_write_bw -s 4096 -n 250 -q 2 -b --report-both";
    let [client, server] =
        Ends::new(&world, line, "--csv t.csv --out_json", "--report_gbits").succeed();
    let trace = world.trace();
    let [ours, theirs] = ["client", "server"].map(|side| {
        let rows = trace.stream(side, "tx");
        let first = rows
            .iter()
            .filter_map(|row| row.get("posted_ns"))
            .min()
            .unwrap();
        let last = rows
            .iter()
            .filter_map(|row| row.get("polled_ns"))
            .max()
            .unwrap();
        500.0 * 4096.0 * 1e9 / (last - first) as f64
    });
    for (end, unit, expected) in [
        (&client, 1_048_576.0, [ours, theirs]),
        (&server, 125e6, [theirs, ours]),
    ] {
        let rows = table_rows(&end.stdout);
        assert_eq!(sizes_and_iterations(&end.stdout), [(4096, 500); 3]);
        for (row, bytes_per_second) in rows.iter().zip([ours + theirs, expected[0], expected[1]]) {
            assert_near(row[3], bytes_per_second / unit, 0.006);
            assert_near(row[4], bytes_per_second / 4096e6, 1e-6);
            assert!(row[2] >= row[3]);
        }
    }
    let json = world.json_file("perftest_out.json");
    assert_eq!(
        json["results"]["BW_average"],
        table_rows(&client.stdout)[0][3]
    );
    assert_eq!(
        json["test_info"]["test"],
        "RDMA_Write_Bidirectional_BW_Test"
    );
}

#[test]
fn latency_is_half_the_gap_between_posts_and_the_slowest_go_to_standard_error() {
    for program in ["ib_send_lat", "ib_write_lat"] {
        let world = World::emulated();
        let ends = Ends::new(&world, &format!("{program} -n 100"), "--csv t.csv -U", "-H");
        let [client, server] = ends.succeed();
        let posts: Vec<i64> = world
            .trace()
            .stream("client", "tx")
            .iter()
            .map(|row| row.int("posted_ns"))
            .collect();
        let mut samples: Vec<f64> = posts
            .windows(2)
            .map(|two| (two[1] - two[0]) as f64 / 2000.0)
            .collect();
        let listed = |end: &Finished| -> Vec<f64> {
            end.stdout
                .lines()
                .filter_map(|line| line.split_once(", ")?.1.parse().ok())
                .collect()
        };
        assert_eq!(listed(&client).len(), 99);
        for (listed, sample) in listed(&client).iter().zip(&samples) {
            assert_near(*listed, *sample, sample * 1e-5);
        }
        assert!(listed(&server).len() == 97 && listed(&server).is_sorted());

        samples.sort_by(f64::total_cmp);
        let average = samples[..97].iter().sum::<f64>() / 97.0;
        let row = &table_rows(&client.stdout)[0];
        for (found, expected) in
            row[2..]
                .iter()
                .zip([samples[0], samples[97], samples[48], average])
        {
            assert_near(*found, expected, 0.006);
        }
        client.says(&[&format!("two slowest samples, {:.2} and", samples[98])]);
    }
}

#[test]
fn a_timed_run_counts_what_lies_between_its_margins() {
    let world = World::emulated();
    let line = "ib_send_bw -s 8 -D 3s -f 1 -Q 1 --rate_limit 1000 --rate_units p --rate_limit_type SW --burst_size 1 --cpu_util";
    let [client, server] = Ends::new(&world, line, "--csv t.csv", "").succeed();
    let trace = world.trace();
    for (end, rows, start) in [
        (client, trace.stream("client", "tx"), "posted_ns"),
        (server, trace.stream("server", "rx"), "polled_ns"),
    ] {
        let start = rows[0].int(start);
        let counted = rows
            .iter()
            .filter(|row| (1_000_000_000..2_000_000_000).contains(&(row.int("polled_ns") - start)))
            .count() as f64;
        let row = &table_rows(&end.stdout)[0];
        assert_eq!((row[1], row[2], row[4]), (counted, 0.0, counted / 1e6));
        assert!((0.0..=100.0).contains(&row[5]));
        end.prints(&["CPU_Util[%]"])
            .says(&["leaves out the first and last 1 s"]);
    }
}

#[test]
fn all_sizes_gives_a_row_and_a_trace_for_each() {
    let world = World::emulated();
    let rows =
        |exponents: std::ops::RangeInclusive<u32>| Vec::from_iter(exponents.map(|it| (1 << it, 5)));
    let [client, server] = Ends::new(&world, "ib_write_bw -a -n 5", "", "").succeed();
    assert_eq!(sizes_and_iterations(&client.stdout), rows(1..=23));
    assert_eq!(sizes_and_iterations(&server.stdout), rows(23..=23));

    for end in Ends::new(&world, "ib_send_bw -a -n 5 -c UD", "--csv t.csv", "-m 256").succeed() {
        assert_eq!(sizes_and_iterations(&end.stdout), rows(1..=8));
    }
    for size in [2, 256] {
        assert_eq!(
            world.json_file(&format!("t-{size}.csv.json"))["plan"]["size"],
            size
        );
    }
}

#[test]
fn an_endless_test_prints_rows_until_it_is_stopped_and_then_its_server_ends() {
    let world = World::emulated();
    let line = "ib_send_bw --run_infinitely -D 1 -s 8 --rate_limit 1000 --rate_units p --rate_limit_type SW";
    let Ends { client, server } = Ends::new(&world, line, "--json t.json", "");
    let (server, mut client) = (server.spawn(), client.spawn());
    crate::support::eventually("two rows", || {
        (table_rows(&client.wait_for("#bytes")).len() >= 2).then_some(())
    });
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    assert!(!table_rows(&server.finish().exits(1).says(&["interrupted"]).stdout).is_empty());
    assert_eq!(world.json_file("t.json")["status"], "complete");
}

#[test]
fn reversed_makes_the_listener_send() {
    for transport in ["RC", "UD", "XRC"] {
        let world = World::emulated();
        let line = format!("ib_send_bw --reversed -s 64 -n 20 -c {transport}");
        let [dialler, listener] = Ends::new(&world, &line, "--csv t.csv -Q 5", "-Q 1").succeed();
        world
            .trace()
            .assert_complete(&[("server", "tx"), ("client", "rx")], 1, 20);
        assert_eq!(table_rows(&dialler.prints(&["RX depth"]).stdout)[0][2], 0.0);
        assert!(table_rows(&listener.prints(&["TX depth"]).stdout)[0][2] > 0.0);
    }
    let [dialler, listener] = succeed("ib_write_bw --reversed -n 20", "", "");
    assert_eq!(sizes_and_iterations(&dialler.stdout), [(65_536, 20)]);
    assert_eq!(table_rows(&dialler.stdout), table_rows(&listener.stdout));
    let rows =
        succeed("ib_read_lat --reversed -R", "", "").map(|end| table_rows(&end.stdout).len());
    assert_eq!(rows, [0, 1]);
}

#[test]
fn each_end_keeps_its_buffers_where_its_own_line_says() {
    for (client, server, memories) in [
        (
            "--use_cuda_dmabuf --use_cuda=1",
            "--use_rocm 0",
            ["cuda:1", "rocm:0"],
        ),
        ("", "--use_cuda 0", ["host", "cuda:0"]),
    ] {
        let gpus = GpuWorld::with(World::emulated(), &[CUDA, ROCM].concat());
        let ends = Ends::new(
            &gpus.0,
            "ib_write_bw -n 5",
            &format!("{client} --json t.json"),
            server,
        );
        let ends = Ends {
            client: gpus.equip(ends.client, "client", ""),
            server: gpus.equip(ends.server, "server", ""),
        };
        for (end, memory) in ends.succeed().iter().zip(memories) {
            assert_eq!(
                end.stdout
                    .contains(&format!("bytes of GPU buffer on {memory}")),
                memory != "host"
            );
            let first_with_size = end
                .stdout
                .lines()
                .find(|line| line.contains("65536") && !line.contains(" address: "));
            assert!(first_with_size.unwrap().starts_with(" 65536 "));
        }
        let plan = &gpus.0.json_file("t.json")["plan"];
        assert_eq!([&plan["memory"], &plan["peer_memory"]], memories);
    }
}
