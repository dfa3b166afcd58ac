//! The wire's delays and each profile's clock. No test needs the machine to be quick.

use crate::scenario::passes;
use crate::support::*;
use crate::sys::*;

fn query_clock(endpoint: Endpoint) -> u64 {
    let context = endpoint.id.raw().verbs;
    let mut values = ibv_values_ex {
        comp_mask: 1,
        ..Default::default()
    };
    assert_eq!(
        c!(extended(context).query_rt_values.unwrap()(
            context,
            &mut values
        )),
        0
    );
    assert_eq!(values.raw_clock.tv_sec, 0);
    values.raw_clock.tv_nsec as u64
}

#[test]
fn stamps_are_the_post_time_plus_the_delays() {
    let cases = [
        ("DELAY_NS=5000", 5000),
        ("DELAY_NS=1 LINK_DELAY_NS=300", 601),
        ("DELAY_TO=127.0.0.1=70,::1=9", 1070),
    ];
    for (settings, delay) in cases {
        passes(&format!("CLOCK_KHZ=1000000 {settings}"), || {
            for (config, round_trip) in [
                (TIMESTAMPED, 2 * delay),
                (
                    Config {
                        datagrams: true,
                        ..TIMESTAMPED
                    },
                    0,
                ),
            ] {
                let (client, server) = pair(config);
                server.post_receives(1, 64);
                let before = query_clock(client);
                client.send(1, b"hello");
                let after = query_clock(client);
                let left = server.recv_cq.next_stamp() - delay;
                assert!((before..=after).contains(&left));
                assert_eq!(client.send_cq.next_stamp(), left + round_trip);
            }
        });
    }
}

#[test]
fn nothing_is_seen_early_and_a_channel_wakes_when_it_is_due() {
    const DELAY: u64 = 30_000_000;
    passes(&format!("DELAY_NS={DELAY}"), || {
        let (client, server) = pair(Config {
            channel: true,
            ..RC
        });
        server.post_receives(2, 64);
        server.recv_cq.arm();
        let posted = now();
        client.send(1, b"hello");
        server.recv_cq.get_event();
        assert!(now() >= posted + DELAY && server.recv_cq.poll().is_some());
        client.send_cq.next();
        assert!(now() >= posted + 2 * DELAY);

        // Arming gives one event, and none for CQEs that are already in the CQ.
        client.send(2, b"hello");
        client.send_cq.next();
        server.recv_cq.arm();
        assert!(!is_readable(server.recv_cq.channel_fd(), 20));
    });
}

#[test]
fn the_truth_file_follows_a_drifting_clock_through_a_wrap() {
    // The scenario's process runs these lines again, and must arrive at the same path.
    let folder;
    let path = match std::env::var("EMULATED_NIC_TRUTH") {
        Ok(inherited) => inherited,
        Err(_) => {
            folder = tempfile::tempdir().unwrap();
            format!("{}/truth.csv", folder.path().display())
        }
    };
    passes(
        &format!("TRUTH={path} CLOCK_KHZ=1000000 CLOCK_DRIFT_PPM=100 CLOCK_BITS=20"),
        || {
            let (client, server) = pair(TIMESTAMPED);
            server.post_receives(2, 64);
            let stamps = [0, 1].map(|wr_id| {
                std::thread::sleep(std::time::Duration::from_millis(20));
                client.send(wr_id, b"hello");
                server.recv_cq.next_stamp()
            });
            server.destroy();
            let truth = std::fs::read_to_string(&path).unwrap();
            let rows: Vec<Vec<_>> = truth
                .lines()
                .map(|line| line.split(',').collect())
                .collect();
            assert_eq!(
                [&rows[0][3..], &rows[1][3..5]],
                [
                    &["direction", "bytes", "posted_ns", "true_ns", "stamp"][..],
                    &["rx", "5"]
                ]
            );
            let number = |row: usize, column: usize| rows[row][column].parse::<u64>().unwrap();
            assert_eq!(
                [number(1, 7), number(2, 7), number(1, 6) - number(1, 5)],
                [stamps[0], stamps[1], 1000]
            );
            let ticks = (number(2, 6) - number(1, 6)) * 10_001 / 10_000;
            assert!(
                [ticks, ticks + 1]
                    .map(|ticks| (stamps[0] + ticks) % (1 << 20))
                    .contains(&stamps[1])
            );
        },
    );
}

#[test]
fn the_wall_clock_is_real_time_plus_its_offset() {
    const SECOND: u64 = 1_000_000_000;
    for (profile, unit) in [("mlx5", SECOND), ("mlx5-realtime", 1 << 32)] {
        passes(
            &format!("{profile} WALLCLOCK_OFFSET_NS=37000000000"),
            || {
                let before = read_clock(libc::CLOCK_REALTIME) / SECOND;
                let cq = pair_with_message(Config {
                    wc_flags: Some(WALLCLOCK),
                    ..RC
                })
                .1
                .recv_cq;
                let stamp = cq.next_field(cq.ex().read_completion_wallclock_ns);
                assert!(
                    (before - 1..=read_clock(libc::CLOCK_REALTIME) / SECOND + 1)
                        .contains(&(stamp / unit - 37))
                );
                assert!(stamp % unit < SECOND);
            },
        );
    }
}

#[test]
fn profiles_advertise_their_clocks() {
    let clocks = [
        ("mlx5", 63, 156_250, true),
        ("mlx4", 48, 427_000, true),
        ("irdma", 17, 0, false),
        ("irdma-gen3", 32, 1_000_000, false),
        ("irdma-gen3-rtt", 32, 1_000_000, false),
        ("iwarp", 0, 0, false),
    ];
    for (profile, bits, khz, readable) in clocks {
        passes(profile, || {
            let context = Id::new(RC).resolve(RC).raw().verbs;
            let mut attr = ibv_device_attr_ex::default();
            c!(extended(context).query_device_ex.unwrap()(
                context,
                std::ptr::null(),
                &mut attr,
                size_of_val(&attr)
            ));
            assert_eq!(
                (attr.completion_timestamp_mask, attr.hca_core_clock),
                ((1 << bits) - 1, khz)
            );
            assert_eq!(extended(context).query_rt_values.is_some(), readable);
            assert_eq!(Cq::new(context, TIMESTAMPED).is_ok(), bits > 0);
        });
    }
}

#[test]
fn some_profiles_refuse_timestamps_late() {
    passes("mlx4", || {
        let config = Config {
            wc_flags: Some(TIMESTAMP | IBV_WC_EX_WITH_SLID),
            ..RC
        };
        assert_eq!(
            Cq::new(Id::new(RC).resolve(RC).raw().verbs, config).err(),
            Some(libc::EOPNOTSUPP)
        );
    });
    passes("mlx5-realtime", || {
        let id = Id::new(RC).resolve(RC);
        assert_eq!(
            Endpoint::without_qp(id, TIMESTAMPED)
                .with_qp(id, TIMESTAMPED)
                .err(),
            Some(libc::EOPNOTSUPP)
        );
    });
}

#[test]
fn old_irdma_stamps_are_a_round_trip_time() {
    for profile in ["irdma", "irdma-gen3-rtt"] {
        passes(&format!("{profile} DELAY_NS=40000"), || {
            assert!((100..103).contains(&pair_with_message(TIMESTAMPED).0.send_cq.next_stamp()));
        });
    }
}
