//! The same random workloads go through libmlx5 and through the direct path. The NIC must be given the same bytes by
//! both, and both must make the same of its CQEs.

use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use cqtrace::internals::*;

use super::{has_libmlx5, on_libmlx5};
use crate::support::World;

const SLOT_BYTES: usize = 1024;
const SLOTS: usize = 8;
/// Tells a copy of the test's process what to do.
const INSIDE: &str = "CQTRACE_DIFFERENTIAL";

#[derive(Clone, Copy, Debug)]
struct Workload {
    kind: SendKind,
    size: u32,
    inline: u32,
    depth: u32,
    post_list: u32,
    signal_every: u64,
    connections: usize,
    posts: u64,
    /// Whether to read only the fields that a run reads by default.
    reads_few_fields: bool,
}

impl Workload {
    fn random(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let verb = random
            .choice([Verb::Send, Verb::Send, Verb::Write, Verb::Read])
            .unwrap();
        // These are on both sides of the limits of scatter-to-CQE, of a WQE's blocks and of BlueFlame.
        let edge = random.choice([
            0, 1, 12, 13, 28, 29, 32, 33, 44, 45, 64, 65, 220, 221, 236, 237,
        ]);
        let size = edge
            .filter(|_| random.bool())
            .unwrap_or_else(|| random.u32(1..=700));
        let post_list = random.choice([1, 1, 1, 2, 5]).unwrap();
        let signal_every = random.choice([1, 1, 3]).unwrap();
        Self {
            kind: SendKind {
                verb,
                has_immediate: verb != Verb::Read && random.bool(),
            },
            size,
            inline: if verb != Verb::Read && random.bool() {
                size
            } else {
                0
            },
            depth: post_list + signal_every + random.u32(..4),
            post_list,
            signal_every: signal_every.into(),
            connections: random.usize(1..=3),
            posts: 150,
            reads_few_fields: random.bool(),
        }
    }

    fn is_received(&self) -> bool {
        self.kind.verb == Verb::Send || self.kind.has_immediate
    }
}

struct Host {
    pd: Arc<Pd>,
    lid: u16,
    /// Its first half is sent, and its second half receives. Both ways of posting use it, so that their WQEs have the same
    /// addresses and keys.
    buffer: Arc<MemoryRegion>,
}

/// A QP that is connected to itself.
struct Looped {
    qp: Arc<Qp>,
    sends: SendWrChain,
    receives: RecvWrChain,
    posted: u64,
}

/// One way of posting and polling, with all that it has seen.
struct Path<'a> {
    host: &'a Host,
    workload: Workload,
    connections: Vec<Looped>,
    cqs: [Cq; 2],
    /// Polling this through libmlx5 runs the NIC.
    idle_cq: Cq,
    cqes: Vec<String>,
}

impl Host {
    fn open() -> Self {
        let device = Device::open("mlx5_0").unwrap();
        let pd = Pd::new(&device).unwrap();
        let bytes = (2 * SLOTS * SLOT_BYTES) as u64;
        Self {
            lid: device.port(1).unwrap().lid,
            buffer: MemoryRegion::new(&pd, bytes, Access::ReadWrite).unwrap(),
            pd,
        }
    }

    fn path_to_itself(&self) -> HandPath {
        HandPath {
            port: 1,
            dlid: self.lid,
            sl: 3,
            is_global: false,
            sgid_index: 0,
            dgid: 0.into(),
            traffic_class: 0,
            flow_label: 0,
            mtu: 4096,
            ack_timeout: 14,
            outstanding_reads: 16,
            send_psn: 0,
            receive_psn: 0,
        }
    }
}

impl<'a> Path<'a> {
    fn new(host: &'a Host, workload: Workload, posting: Posting) -> Self {
        let Workload {
            kind,
            size,
            depth,
            connections,
            ..
        } = workload;
        let device = host.pd.device();
        let few = CqeFields::BYTE_LEN | CqeFields::TIMESTAMP;
        let beyond_mlx5 = CqeFields::PKEY_INDEX | CqeFields::TM_INFO | CqeFields::WALLCLOCK;
        let format = CqFormat::extended(CqeFields::all().difference(beyond_mlx5), true);
        let settings = CqSettings {
            read: if workload.reads_few_fields {
                few
            } else {
                format.fields
            },
            size: depth * connections as u32,
            ..CqSettings::small(format)
        };
        let mut cqs = [(); 2].map(|()| Cq::new(device, &settings).unwrap());
        let domain = host.pd.for_one_thread().unwrap();
        let mut connect = |_| {
            let settings = QpSettings {
                send_cq: &cqs[0],
                receive_cq: &cqs[1],
                sends: depth,
                receives: depth,
                inline: workload.inline,
                srq: None,
            };
            let owner = QpOwner::ByHand(
                QpType::Rc,
                QpPort {
                    port: 1,
                    pkey_index: 0,
                },
            );
            let qp =
                Qp::for_data(owner, &domain, &settings, posting, ScatterToCqe::Allowed).unwrap();
            qp.connect_by_hand(&host.path_to_itself(), qp.number())
                .unwrap();
            if posting == Posting::Direct {
                cqs[0].read_directly(&qp, Direction::Tx).unwrap();
                cqs[1].read_directly(&qp, Direction::Rx).unwrap();
            }
            let to = Addressing::Connected;
            Looped {
                sends: SendWrChain::new(&qp, &to, kind, workload.post_list, &host.buffer, 0, size)
                    .unwrap(),
                receives: RecvWrChain::for_qp(&qp, &host.buffer, SLOTS * SLOT_BYTES, size),
                posted: 0,
                qp,
            }
        };
        let connections = (0..connections).map(&mut connect).collect();
        let pattern: Vec<u8> = (0..2 * SLOTS * SLOT_BYTES)
            .map(|at| (at % 251) as u8)
            .collect();
        host.buffer.write(0, &pattern);
        Self {
            host,
            workload,
            connections,
            cqs,
            idle_cq: Cq::new(device, &CqSettings::small(CqFormat::PLAIN)).unwrap(),
            cqes: Vec::new(),
        }
    }

    fn post(&mut self, index: usize) {
        let Workload {
            kind,
            size,
            post_list,
            signal_every,
            ..
        } = self.workload;
        let connection = &mut self.connections[index];
        let first = connection.posted;
        let id = (index as u64) << 48 | first;
        let slot = |number: u64| number as usize % SLOTS * SLOT_BYTES;
        if self.workload.is_received() {
            let mut numbers = first..;
            let next = || {
                numbers
                    .next()
                    .map(|it| (it, Some(SLOTS * SLOT_BYTES + slot(it))))
                    .unwrap()
            };
            connection.receives.post(post_list, next).unwrap();
        }
        let sends = &mut connection.sends;
        for (wr, number) in (0..post_list as usize).zip(first..) {
            sends.set_payload(wr, slot(number * 3) + number as usize % 7, size);
            sends.set_signalled(wr, (number + 1) % signal_every == 0);
            sends.set_target(
                wr,
                self.host.buffer.remote(),
                SLOTS * SLOT_BYTES + slot(number),
            );
            if kind.has_immediate {
                sends.set_immediate(wr, 0x1234_0000 + number as u32);
            }
        }
        if post_list == 1 && first.is_multiple_of(2) {
            assert_eq!(sends.post_singly(id, &[0.into()], || 0), (1, Ok(())));
        } else {
            sends.post(id, post_list).unwrap();
        }
        connection.posted += u64::from(post_list);
    }

    fn place_of(&self, qp_num: u32) -> Option<usize> {
        self.connections
            .iter()
            .position(|it| it.qp.number() == qp_num)
    }

    /// Runs the NIC until it is idle, and describes each CQE by the fields that are valid in it.
    fn poll(&mut self) {
        let mut found = Completions::with_capacity(3);
        let device = self.host.pd.device();
        let before = device.read_clock().unwrap().0;
        for _ in 0..4 {
            self.idle_cq.poll(&mut found).unwrap();
        }
        let times = before..=device.read_clock().unwrap().0;
        for cq in 0..2 {
            while self.cqs[cq].poll(&mut found).unwrap() > 0 {
                for (cqe, extras) in found.entries().iter().zip(found.extras()) {
                    let wc = cqe.raw();
                    let mut line = format!("CQ {cq}: {:#x} {}", cqe.id(), cqe.status().name());
                    if !cqe.succeeded() {
                        line += &format!(" vendor {}", wc.vendor_err);
                    } else {
                        assert!(times.contains(&extras.ticks), "{line}");
                        line += &format!(" {} bytes", wc.byte_len);
                    }
                    if !self.workload.reads_few_fields {
                        line += &format!(" on {:?}", self.place_of(wc.qp_num));
                    }
                    if !self.workload.reads_few_fields && cqe.succeeded() {
                        let (peer, tag) =
                            (self.place_of(wc.src_qp), self.place_of(extras.flow_tag));
                        let slid_is_own = wc.slid == self.host.lid;
                        let path = (slid_is_own, wc.sl, wc.dlid_path_bits, extras.cvlan);
                        line += &format!(
                            " {:?}",
                            (wc.opcode, wc.wc_flags, cqe.immediate(), peer, tag, path)
                        );
                    }
                    self.cqes.push(line);
                }
            }
        }
    }

    fn run(&mut self) {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..self.workload.posts {
            self.post(random.usize(..self.workload.connections));
            self.poll();
        }
        let mut memory = vec![0; 2 * SLOTS * SLOT_BYTES];
        self.host.buffer.read(0, &mut memory);
        self.cqes.push(format!("memory: {memory:?}"));
    }

    /// The stand-in's log, with each QP's place for its number, and only the half of each doorbell register.
    fn normalised(&self, log: &str) -> Vec<String> {
        let line = |line: &str| {
            let mut words: Vec<String> = line.split(' ').map(str::to_owned).collect();
            let qp_num: u32 = words[1].parse().unwrap();
            words[1] = self.place_of(qp_num).unwrap().to_string();
            if words[0] == "blueflame" {
                words[2] = (words[2].parse::<u32>().unwrap() % 512).to_string();
            }
            if words[0] == "blueflame" || words[0] == "send" {
                assert_eq!(words[3][8..14], format!("{qp_num:06x}"));
                let used = used_digits(&words[3]);
                let unused = "-".repeat(words[3].len() - used);
                words[3].replace_range(used.., &unused);
                words[3].replace_range(8..14, "------");
                // `ibv_wr_*` leaves an unused immediate as the ring had it.
                if !self.workload.kind.has_immediate && words[3].len() >= 32 {
                    words[3].replace_range(24..32, "--------");
                }
            }
            words.join(" ")
        };
        log.lines().map(line).collect()
    }
}

/// How many hex digits of a WQE mean something. The rest of its last segment or block is whatever the ring held before,
/// and rings differ in size, since libmlx5 sizes one for `ibv_wr_*` by its operations.
fn used_digits(wqe: &str) -> usize {
    let field = |bytes: std::ops::Range<usize>| {
        usize::from_str_radix(wqe.get(2 * bytes.start..2 * bytes.end)?, 16).ok()
    };
    let segments = field(7..8).unwrap();
    let is_send = matches!(field(3..4), Some(0x0a | 0x0b));
    let data = if is_send { 16 } else { 32 };
    let bytes = match field(data..data + 4) {
        Some(header) if 16 * segments > data && header >> 31 == 1 => data + 4 + (header & 0xffff),
        _ => 16 * segments,
    };
    wqe.len().min(2 * bytes)
}

/// What the NIC was given, and then the CQEs and the memory.
fn transcript(host: &Host, workload: Workload, posting: Posting) -> Vec<String> {
    let mut log = std::fs::File::options()
        .read(true)
        .append(true)
        .create(true)
        .open("log")
        .unwrap();
    log.seek(SeekFrom::End(0)).unwrap();
    let mut path = Path::new(host, workload, posting);
    path.run();
    let mut text = String::new();
    log.read_to_string(&mut text).unwrap();
    [path.normalised(&text), path.cqes].concat()
}

#[track_caller]
fn assert_same(direct: &[String], library: &[String], case: impl std::fmt::Debug) {
    for (number, (direct, library)) in direct.iter().zip(library).enumerate() {
        assert_eq!(direct, library, "line {number} of {case:?}");
    }
    assert_eq!(direct.len(), library.len(), "{case:?}");
}

/// Runs this test again on libmlx5, with `task` in [`INSIDE`]. Returns what that printed.
fn run_inside(task: &str, settings: &[(&str, &str)]) -> String {
    let world = World::emulated();
    let program = std::env::current_exe().unwrap();
    let name = std::thread::current().name().unwrap().to_owned();
    let command = on_libmlx5(
        &world,
        &format!("{} --exact {name} --nocapture", program.display()),
    );
    let command = command.env(INSIDE, task).env("FAKE_MLX5_LOG", "log");
    let command =
        (settings.iter()).fold(command, |command, (name, value)| command.env(name, value));
    command.run().succeeds().prints(&["1 passed"]).stdout
}

#[test]
fn wqes_doorbells_and_cqes_are_libmlx5s() {
    let Ok(seeds) = std::env::var(INSIDE) else {
        if has_libmlx5() {
            run_inside("0 120", &[]);
            run_inside("120 160", &[("MLX5_CQE_SIZE", "128")]);
            run_inside("160 175", &[("MLX5_POST_SEND_PREFER_BF", "0")]);
            run_inside("175 190", &[("MLX5_SHUT_UP_BF", "1")]);
        }
        return;
    };
    let (first, end) = seeds.split_once(' ').unwrap();
    let mut workloads: Vec<_> = (first.parse().unwrap()..end.parse().unwrap())
        .map(Workload::random)
        .collect();
    if first == "0" {
        // The counters in WQEs, CQEs and doorbell records wrap at 65,536.
        workloads.push(Workload {
            kind: SendKind::SEND,
            size: 100,
            inline: 100,
            depth: 8,
            post_list: 5,
            connections: 1,
            posts: 14_000,
            ..Workload::random(0)
        });
    }
    let host = Host::open();
    for workload in workloads {
        let direct = transcript(&host, workload, Posting::Direct);
        let count = |kind: &str| direct.iter().filter(|line| line.starts_with(kind)).count() as u64;
        assert_eq!(
            count("send "),
            workload.posts * u64::from(workload.post_list),
            "{workload:?}"
        );
        assert_eq!(
            [count("send-doorbell "), count("blueflame ")],
            [workload.posts; 2],
            "{workload:?}"
        );
        assert!(count("CQ 0") > 0 && (count("CQ 1") > 0) == workload.is_received());
        for posting in [Posting::List, Posting::Builders(workload.kind)] {
            assert_same(
                &direct,
                &transcript(&host, workload, posting),
                (workload, posting),
            );
        }
    }
}

#[test]
fn error_cqes_are_decoded_as_libmlx5_decodes_them() {
    if let Ok(task) = std::env::var(INSIDE) {
        let workload = Workload {
            kind: SendKind::SEND,
            size: 100,
            inline: 0,
            depth: 8,
            post_list: 3,
            signal_every: 2,
            connections: 2,
            posts: 12,
            reads_few_fields: false,
        };
        let posting = if task == "direct" {
            Posting::Direct
        } else {
            Posting::List
        };
        for line in transcript(&Host::open(), workload, posting) {
            println!("{line}");
        }
        return;
    }
    if !has_libmlx5() {
        return;
    }
    // The last is none that libmlx5 knows.
    let syndromes = [
        0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x7f,
    ];
    let sends = syndromes.map(|syndrome| ("FAKE_MLX5_SEND_ERROR", syndrome));
    let mut statuses = std::collections::BTreeSet::new();
    for (setting, syndrome) in sends.into_iter().chain([("FAKE_MLX5_RECV_ERROR", 0x01)]) {
        // The failing WQE is an unsignalled one, in the middle of a list.
        let fault = format!("11:{syndrome}:77");
        let [direct, library] = ["direct", "library"].map(|task| {
            let output = run_inside(task, &[(setting, &fault)]);
            let cqes = output.lines().filter(|line| line.starts_with("CQ "));
            cqes.map(str::to_owned).collect::<Vec<_>>()
        });
        assert_same(&direct, &library, (setting, syndrome));
        let failed = direct
            .iter()
            .find(|line| line.contains("vendor 77"))
            .unwrap();
        statuses.insert(failed.split(' ').nth(3).unwrap().to_owned());
    }
    assert_eq!(statuses.len(), syndromes.len());
}
