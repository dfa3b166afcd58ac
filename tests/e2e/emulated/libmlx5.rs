//! The real libibverbs and libmlx5 judge a run's set-up, over the stand-in kernel of `scripts/fake-mlx5`. These tests
//! call what a run calls, in one process, so that they can try hundreds of plans.

pub mod two_processes;

use std::process::Command;
use std::sync::Arc;

use cqtrace::internals::*;
use serde_json::{Value, json};

use crate::support::{self, CQTRACE, has_tool, is_available};

pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/fake-mlx5");

pub fn has_stand_in() -> bool {
    let has_headers = std::fs::exists("/usr/include/infiniband/mlx5dv.h").unwrap();
    has_tool("gcc") && is_available("libibverbs-dev", has_headers)
}

/// Runs `body` in a copy of this test's process that has the stand-in preloaded.
fn on_libmlx5(settings: &[&str], body: impl FnOnce(&Mlx5)) {
    const INSIDE: &str = "CQTRACE_ON_LIBMLX5";
    if std::env::var_os(INSIDE).is_some() {
        return body(&Mlx5::open());
    }
    if !has_stand_in() {
        return;
    }
    let mut command = support::Command::new([SCRIPT].into_iter(), ".".as_ref())
        .arg(std::env::current_exe().unwrap())
        .arg("--exact")
        .arg(std::thread::current().name().unwrap());
    for setting in settings.iter().chain(&["FAKE_MLX5_INIT_QPS", INSIDE]) {
        command = command.env(setting, "1");
    }
    command.run().succeeds().prints(&["1 passed"]);
}

struct Mlx5 {
    pd: Arc<Pd>,
    caps: DeviceCaps,
    /// The device's entry in `cqtrace devices --json`.
    shown: Value,
}

impl Mlx5 {
    fn open() -> Self {
        let devices = Command::new(CQTRACE).args(["devices", "--json"]).output();
        let mut survey: Value = serde_json::from_slice(&devices.unwrap().stdout).unwrap();
        let (name, device) = Device::open_all().unwrap().remove(0);
        assert_eq!(name, "mlx5_0");
        let pd = Pd::new(&device.unwrap()).unwrap();
        Self {
            caps: pd.caps(1).unwrap(),
            pd,
            shown: survey["devices"][0].take(),
        }
    }

    /// `path` is below `limits`, such as `send_queues/rc/max_depth`.
    fn limit(&self, path: &str) -> u32 {
        let found = self.shown.pointer(&format!("/limits/{path}"));
        found.and_then(Value::as_u64).expect(path) as u32
    }

    /// Creates every CQ, MR, SRQ and QP of both ends.
    fn set_up(&self, request: &Request) -> Result<()> {
        let plan = request.fit(&[&self.caps])?;
        plan.check_device(&self.caps)?;
        for &side in Side::ALL {
            let pd = Pd::new(self.pd.device())?;
            let capture = Capture::choose(&pd, &plan, CqeFields::NONE)?;
            let context = RunContext::new(plan.clone(), side, &pd, capture)?;
            let mut roles = vec![QpRole::Both];
            if plan.has_unidirectional_qps() {
                roles.clear();
                roles.extend(plan.sends(side).then_some(QpRole::Sends));
                roles.extend(plan.sends(side.other()).then_some(QpRole::Receives));
            }
            let mut store = RecordStore::in_memory();
            for thread in 0..plan.threads {
                let core = Core::choose(thread as usize, &[], None);
                let mut worker =
                    WorkerSetup::new(&context, thread, core, &mut store, &mut || Ok(()))?;
                worker.create_credit_qp(QpOwner::Verbs(QpType::Rc))?;
                for index in 0..plan.connections_of(thread).count() {
                    for &role in &roles {
                        worker.create_data_qp(
                            index,
                            role,
                            QpOwner::Verbs(plan.transport.into()),
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    #[track_caller]
    fn accepts(&self, request: &Request) {
        assert_eq!(self.set_up(request), Ok(()), "{request:?}");
    }

    /// Checks that `limit` is accepted, and that one more is refused with `limit` as the remedy.
    #[track_caller]
    fn has_limit(&self, flag: &str, limit: u32, request_for: impl Fn(u32) -> Request) {
        self.accepts(&request_for(limit));
        let beyond = request_for(limit + 1);
        let error = self.set_up(&beyond).expect_err(flag);
        let remedy = format!("use {flag} {limit} or less");
        assert!(
            error.kind() == ErrorKind::Unsupported && error.remedy().unwrap().starts_with(&remedy),
            "{error:?} does not say `{remedy}` for {beyond:?}"
        );
    }
}

fn request(transport: Transport, op: Op, change: impl FnOnce(&mut Request)) -> Request {
    let mut request = Request::default();
    request.plan.count = Some(1000);
    request.plan.transport = transport;
    request.plan.op = op;
    if op.is_atomic() {
        request.plan.size = 8;
    }
    change(&mut request);
    request
}

#[test]
fn libmlx5_accepts_every_kind_of_cq_qp_srq_and_mr() {
    let variants: [fn(&mut Plan); 11] = [
        |_| {},
        |plan| plan.pattern = Pattern::Stream,
        |plan| plan.pattern = Pattern::Pingpong,
        |plan| plan.srq = true,
        |plan| plan.verify = true,
        |plan| plan.size = 0,
        |plan| plan.timestamps = Timestamps::Host,
        |plan| plan.timestamps = Timestamps::Wallclock,
        |plan| (plan.timestamps, plan.wc_fields) = (Timestamps::Nic, WcField::ALL.to_vec()),
        |plan| (plan.wait, plan.relaxed_ordering) = (Wait::Event, Some(RelaxedOrdering::Off)),
        |plan| (plan.connections, plan.threads, plan.cq) = (4, 2, CqSharing::PerConnection),
    ];
    on_libmlx5(&[], |mlx5| {
        let mut accepted = 0;
        for &transport in Transport::ALL {
            for &op in Op::ALL {
                for variant in variants {
                    let request = request(transport, op, |request| variant(&mut request.plan));
                    if request.fit(&[&mlx5.caps]).is_ok() {
                        mlx5.accepts(&request);
                        accepted += 1;
                    }
                }
            }
        }
        assert!(accepted > 150, "{accepted}");
        assert!(mlx5.pd.for_one_thread().is_some());
    });
}

#[test]
fn libmlx5s_send_queues_hold_what_devices_shows_and_no_more() {
    on_libmlx5(&[], |mlx5| {
        // A WR's blocks of 64 bytes, of which a queue has 32,768: 4 on RC and XRC and 2 on UD, or up to 16 with inline data.
        assert_eq!(
            mlx5.shown["limits"]["send_queues"],
            json!({
                "rc": {"max_depth": 8192, "max_inline": 828, "max_depth_at_max_inline": 2048},
                "ud": {"max_depth": 16384, "max_inline": 828, "max_depth_at_max_inline": 2340},
                "xrc": {"max_depth": 8192, "max_inline": 812, "max_depth_at_max_inline": 2048},
            })
        );
        for &transport in Transport::ALL {
            let limit = |key| mlx5.limit(&format!("send_queues/{transport}/{key}"));
            let sized = |depth, inline, size| {
                request(transport, Op::Send, |request| {
                    (request.depth, request.inline, request.plan.size) =
                        (Some(depth), inline, size);
                    request.plan.datapath = serde_json::from_value(json!("post-send")).unwrap();
                })
            };
            // A message that is too long to be inline leaves the default inline size no room to take.
            mlx5.has_limit("--depth", limit("max_depth"), |depth| {
                sized(depth, None, 1024)
            });
            let inline = limit("max_inline");
            mlx5.has_limit("--inline", inline, |size| sized(1, Some(size), size));
            mlx5.has_limit("--depth", limit("max_depth_at_max_inline"), |depth| {
                sized(depth, Some(inline), inline)
            });
        }
        let deep = |op, verify, depth| {
            request(Transport::Rc, op, |request| {
                (request.depth, request.plan.verify) = (Some(depth), verify);
                request.plan.datapath = serde_json::from_value(json!("post-send")).unwrap();
            })
        };
        mlx5.has_limit("--depth", 6553, |depth| deep(Op::Send, false, depth));
        mlx5.has_limit("--depth", 8192, |depth| deep(Op::Read, false, depth));
        mlx5.has_limit("--depth", 3276, |depth| deep(Op::Write, true, depth));
        // A QP that is made for `ibv_wr_*` and one opcode has no room for the others, so a read takes one block.
        mlx5.has_limit("--depth", 32_768, |depth| {
            request(Transport::Rc, Op::Read, |it| it.depth = Some(depth))
        });
    });
}

#[test]
fn libmlx5s_receive_queues_tags_and_cqs_hold_what_devices_shows() {
    on_libmlx5(&[], |mlx5| {
        let shared = mlx5.limit("max_srq_wr");
        for (transport, op, srq, limit) in [
            (Transport::Rc, Op::Send, false, mlx5.limit("max_qp_wr")),
            (Transport::Ud, Op::Send, false, mlx5.limit("max_qp_wr")),
            (Transport::Rc, Op::Send, true, shared),
            (Transport::Xrc, Op::Send, false, shared),
            (Transport::Rc, Op::Tagged, false, shared - 33),
        ] {
            mlx5.has_limit("--rx-depth", limit, |rx_depth| {
                request(transport, op, |request| {
                    (request.rx_depth, request.plan.srq) = (Some(rx_depth), srq);
                })
            });
        }
        mlx5.has_limit("--tags", mlx5.limit("max_tags"), |tags| {
            request(Transport::Rc, Op::Tagged, |request| {
                request.tags = Some(tags)
            })
        });
        mlx5.has_limit("--comp-vector", mlx5.limit("comp_vectors") - 1, |vector| {
            request(Transport::Rc, Op::Send, |request| {
                request.plan.comp_vector = Some(vector)
            })
        });
        // 129 connections share a receive CQ that all but fills the largest.
        mlx5.has_limit("--rx-depth", mlx5.limit("max_cqe") / 129, |rx_depth| {
            request(Transport::Rc, Op::Send, |request| {
                (request.rx_depth, request.plan.connections) = (Some(rx_depth), 129);
                request.plan.pattern = Pattern::Stream;
            })
        });
    });
}

#[test]
fn libmlx5_on_roce_is_found_to_have_no_tag_matching() {
    on_libmlx5(&["FAKE_MLX5_ROCE"], |mlx5| {
        assert_eq!(mlx5.shown["features"]["tag_matching"], false);
        let error = mlx5.set_up(&request(Transport::Rc, Op::Tagged, |_| {}));
        assert_eq!(error.unwrap_err().message(), "mlx5_0 has no tag matching");
        mlx5.accepts(&request(Transport::Xrc, Op::Send, |_| {}));
    });
}
